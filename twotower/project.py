"""The Python API. Every command of the CLI is one of these methods.

Methods import what they need when called: `status` should not wait for PyTorch.
"""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock

from twotower.pipeline.pipelines import PIPELINES
from twotower_core.errors import InputError
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.operations import SearchMode
from twotower_serving.registry.versions import CHALLENGER, CHAMPION, Registry

if TYPE_CHECKING:
    from twotower.operations.status import Status
    from twotower.pipeline.runs import Run
    from twotower_features.ingest.reader import DataSummary
    from twotower_serving.retrieval.retriever import Retriever
    from twotower_training.evaluation.results import Comparison

# Given a step's name and a function that does it, calls that function with a `Progress`.
Watcher = Callable[[str, Callable[[Progress], str]], object]


def _silently(name: str, step: Callable[[Progress], str]) -> str:
    return step(unwatched)


class Project:
    """A spec and everything stored for it.

    `spec` is a path, or the spec's content as a dict, whose paths are relative to the working
    folder. `frames` gives pandas or polars frames to use in place of some of those paths.
    """

    def __init__(
        self, spec: str | Path | Mapping[str, Any], frames: Mapping[str, Any] | None = None
    ) -> None:
        self.spec = (
            Spec.parse(dict(spec), Path.cwd()) if isinstance(spec, Mapping) else Spec.load(spec)
        )
        self.frames = frames or {}
        self.settings = Settings.from_environment(self.spec)
        self.registry = Registry(self.spec, self.settings)

    def check(self) -> "DataSummary":
        """Read and validate the tables, changing nothing that is live."""
        from twotower.pipeline.steps import validate as data
        from twotower_features.validation.checks import validate

        reading = data.read(self.spec, self.settings, self.frames)
        previous = data.last_profile(self.spec, self.settings)
        validate(self.spec, reading.dataset, previous).raise_if_failed()
        return reading.summary

    def run(
        self,
        *,
        local: bool = False,
        cutoff: datetime | None = None,
        accept_changes: bool = False,
        watcher: Watcher = _silently,
    ) -> "Run":
        """The whole pipeline. Raises `RefusedError` if the gate keeps the model from going live."""
        return self._perform("retrain", watcher, cutoff, local, accept_changes)

    def refresh(self, *, accept_changes: bool = False, watcher: Watcher = _silently) -> "Run":
        """Bring the features and the champion's index up to date, without training."""
        self._version(CHAMPION)
        return self._perform("refresh", watcher, None, False, accept_changes)

    def open(
        self, alias: str = CHAMPION, search: SearchMode | None = None
    ) -> AbstractContextManager["Retriever"]:
        """The live release, to ask in this process what the HTTP API would answer."""
        from twotower_serving.retrieval.reloader import open_retriever

        return open_retriever(self.spec, self.settings, alias, search)

    def promote(self, version: str = CHALLENGER) -> str:
        """Make a version, given by number or alias, the champion. Returns its number."""
        from twotower.operations.promotion import promote

        return promote(self.registry, self._version(version))

    def rollback(self) -> str:
        """Go back to the previous champion, and hold automatic promotion. Returns its number."""
        from twotower.operations.promotion import rollback

        return rollback(self.registry)

    def status(self) -> "Status":
        from twotower.operations.status import status_of

        return status_of(self.registry)

    def report(self, version: str = CHALLENGER) -> Path:
        """The HTML report of the run that made a version; by default, the newest."""
        return self.registry.download(self._version(version), "report.html")

    def evaluate(
        self,
        version: str = CHAMPION,
        *,
        baselines: bool = False,
        ablate: bool = False,
        recommendations: Path | None = None,
        progress: Progress = unwatched,
    ) -> "Comparison":
        """Score a version on sessions it has not learned from.

        Until the tables have enough of those, its twin is scored on the held-out window.
        """
        from twotower.evaluation.comparison import compare
        from twotower.pipeline.steps import validate
        from twotower_core.data.clock import to_micros
        from twotower_core.data.market import Market
        from twotower_training.evaluation.splitting import held_out

        number = self._version(version)
        market = Market(self.spec, validate.read(self.spec, self.settings, self.frames).dataset)
        release = self.registry.load(number)
        if len(held_out(market, to_micros(release.trained_through))) < self.spec.gate.min_sessions:
            release = self.registry.load_scored(number)
        return compare(
            market,
            to_micros(release.trained_through),
            release,
            baselines=baselines,
            ablate=ablate,
            recommendations=recommendations,
            progress=progress,
        )

    def erase(self, user_id: str) -> None:
        """Delete what is stored of a user, and ignore their rows in the tables from now on."""
        from twotower.operations.erasure import erase

        with self._lock:  # Not under a run's feet: erasing deletes its copy of the tables.
            erase(self.spec, self.settings, user_id)

    @property
    def _lock(self) -> FileLock:
        return FileLock(self.settings.state(self.spec) / "run.lock")

    def _version(self, name: str) -> str:
        number = name if name.isdecimal() else self.registry.resolve(name)
        if number is None:
            raise InputError(f"`{self.spec.name}` has no `{name}` yet. Train one: `twotower run`.")
        return number

    def _perform(
        self,
        pipeline: str,
        watcher: Watcher,
        cutoff: datetime | None,
        local: bool,
        accept_changes: bool,
    ) -> "Run":
        from twotower.pipeline.runner import perform
        from twotower.pipeline.runs import Run
        from twotower_core.runtime.files import remove
        from twotower_serving.index.milvus import lite

        def step(progress: Progress) -> str:
            run.progress = progress
            if name in ("index", "reindex"):  # Held to the end, so that Milvus Lite starts once.
                stack.enter_context(lite.connect(self.settings))
            return perform(run, name)

        def wait(progress: Progress) -> str:
            lock.acquire()
            return "another run of this spec has finished"

        lock = self._lock
        with ExitStack() as stack:
            try:
                lock.acquire(blocking=False)
            except TimeoutError:
                watcher("wait", wait)
            stack.callback(lock.release)
            run = Run.start(
                self.spec, pipeline, cutoff=cutoff, local=local, accept_changes=accept_changes
            )
            run.frames = self.frames
            stack.callback(remove, run.work)
            for name in PIPELINES[pipeline]:
                watcher(name, step)
        return run
