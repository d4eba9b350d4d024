"""The Python API. Every command of the CLI is one of these methods.

Methods import what they need when called: `status` should not wait for PyTorch.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

from twotower.pipeline.move_to_storage import move_to_storage
from twotower_core.errors import InputError
from twotower_core.runtime.progress import Progress, Watcher, silently, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.operations import SearchMode
from twotower_serving.registry.versions import CHALLENGER, CHAMPION, Registry

if TYPE_CHECKING:
    import polars as pl

    from twotower.operations.status import Status
    from twotower.pipeline.runs import Run
    from twotower.trials.results import Trials
    from twotower_features.ingest.summary import DataSummary
    from twotower_serving.retrieval.retriever import Retriever
    from twotower_training.evaluation.results import Comparison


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
        move_to_storage(self.spec, self.settings)

    def check(self) -> DataSummary:
        """Read all of the tables and validate them, changing nothing that is live."""
        from twotower.pipeline.shard_execution import event_store
        from twotower_features.export import read_export, validate_export
        from twotower_features.feast_inputs.datasets import with_feast_inputs

        spec, settings = self.spec, self.settings
        with event_store(spec, settings).using() as store:
            export = read_export(spec, settings, store, self.frames, afresh=True)
            validate_export(spec, settings, export)
            export = with_feast_inputs(
                export, spec.signature, spec, settings, past=True, present=True
            )
        return export.summary

    def run(
        self,
        *,
        local: bool = False,
        cutoff: datetime | None = None,
        accept_changes: bool = False,
        watcher: Watcher = silently,
    ) -> Run:
        """The whole pipeline. Raises `RefusedError` if the gate keeps the model from going live."""
        from twotower.pipeline.runner import run_pipeline

        return run_pipeline(
            self.spec,
            "retrain",
            self.frames,
            watcher,
            cutoff=cutoff,
            local=local,
            accept_changes=accept_changes,
        )

    def materialize(
        self, *, local: bool = False, accept_changes: bool = False, watcher: Watcher = silently
    ) -> Run:
        """Validate the tables and bring the features up to date, as the hourly DAG does."""
        from twotower.pipeline.runner import run_pipeline

        return run_pipeline(
            self.spec, "features", self.frames, watcher, local=local, accept_changes=accept_changes
        )

    def refresh(
        self, *, local: bool = False, accept_changes: bool = False, watcher: Watcher = silently
    ) -> Run:
        """Bring the features and the champion's index up to date, without training."""
        from twotower.pipeline.runner import run_pipeline

        self.version_number(CHAMPION)
        return run_pipeline(
            self.spec, "refresh", self.frames, watcher, local=local, accept_changes=accept_changes
        )

    def open(
        self, alias: str = CHAMPION, search: SearchMode | None = None
    ) -> AbstractContextManager[Retriever]:
        """The live release, to ask in this process what the HTTP API would answer."""
        from twotower_serving.retrieval.reloader import open_retriever

        return open_retriever(self.spec, self.settings, alias, search)

    def promote(self, version: str = CHALLENGER) -> str:
        """Make a version, given by number or alias, the champion. Returns its number."""
        from twotower.operations.promote_and_rollback import promote

        return promote(self.registry, self.version_number(version), self._refresh_for)

    def rollback(self) -> str:
        """Go back to the previous champion, and hold automatic promotion. Returns its number."""
        from twotower.operations.promote_and_rollback import rollback

        return rollback(self.registry, self._refresh_for)

    def status(self) -> Status:
        from twotower.operations.status import status_of

        return status_of(self.registry)

    def feast_repo(self) -> Path:
        """The Feast repository, made to lead to today's services. It asks none of them."""
        from twotower_features.repository import write_repository

        return write_repository(self.spec, self.settings)

    def report(self, version: str = CHALLENGER) -> Path:
        """The HTML report of the run that made a version; by default, the newest."""
        return self.registry.download(self.version_number(version), "report.html")

    def evaluate(
        self,
        version: str = CHAMPION,
        *,
        baselines: bool = False,
        ablate: bool = False,
        recommendations: Path | None = None,
        progress: Progress = unwatched,
    ) -> Comparison:
        """Score a version on sessions it has not learned from.

        Until the tables have enough of those, its twin is scored on the held-out window.
        """
        from twotower.evaluation.against_baselines import compare
        from twotower.pipeline.shard_execution import event_store
        from twotower.pipeline.tables_by_signature import read_past
        from twotower_core.data.clock import to_micros
        from twotower_training.evaluation.splitting import held_out, held_out_users

        number = self.version_number(version)
        release = self.registry.load(number)
        spec, settings = self.spec, self.settings
        with event_store(spec, settings, local=True).using() as store:
            market = read_past(release.signature, spec, settings, store, self.frames)
            learned = to_micros(release.trained_through)
            if len(held_out(held_out_users(market, learned), learned)) < spec.gate.min_sessions:
                release = self.registry.load_scored(number)
            split = to_micros(release.trained_through)
            return compare(
                held_out_users(market, split),
                split,
                release,
                baselines=baselines,
                ablate=ablate,
                recommendations=recommendations,
                progress=progress,
            )

    def try_settings(
        self,
        grid: Mapping[str, Sequence[object]] | None = None,
        *,
        local: bool = False,
        progress: Progress = unwatched,
    ) -> Trials:
        """Train and score every combination of some keys' values, changing nothing that is live.

        The champion's settings and the spec's are trained and scored beside them, on one split.
        """
        from twotower.trials.settings import combinations

        specs = combinations(self.spec, grid or {})  # So that a typo is refused at once.
        from twotower.trials.comparison import compare_settings

        return compare_settings(self.registry, self.frames, specs, local=local, progress=progress)

    def embed(self, requests: Any, version: str = CHAMPION) -> pl.DataFrame:
        """The vector of each past request, from what the tables had before its `time`."""
        import polars as pl

        return pl.concat(self.embed_in_parts(requests, version))

    def embed_in_parts(self, requests: Any, version: str = CHAMPION) -> Iterator[pl.DataFrame]:
        """The rows of `embed`, some at a time, for more than fit in memory."""
        from twotower.operations.past_vectors import past_vectors

        return past_vectors(self.registry, self.version_number(version), self.frames, requests)

    def erase(self, user_id: str) -> None:
        """Delete what is stored of a user, and ignore their rows in the tables from now on."""
        from twotower.operations.erasure import erase

        erase(self.spec, self.settings, user_id)

    def version_number(self, name: str) -> str:
        """The number of a version that is given by number or alias."""
        number = name if name.isdecimal() else self.registry.resolve(name)
        if number is None:
            raise InputError(f"`{self.spec.name}` has no `{name}` yet. Train one: `twotower run`.")
        return number

    def _refresh_for(self, version: str) -> Run:
        from twotower.pipeline.runner import run_pipeline

        return run_pipeline(self.spec, "refresh", self.frames, silently, prepares=version)
