"""MLflow: every release is a version of the registered model that has the spec's name."""

import os
import sqlite3
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.files import atomic, remove, write_text
from twotower_core.runtime.locks import lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature

if TYPE_CHECKING:
    from mlflow import MlflowClient

    from twotower_core.release import Release

CHAMPION = "champion"
CHALLENGER = "challenger"

_RELEASE = "model/artifacts/release"
_SCORED = "scored"
_RUN_TAG = "twotower.run"
_ARTIFACT_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)

# By default MLflow's client tries a dead server for minutes.
_CLIENT_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
}
for _name, _value in _CLIENT_DEFAULTS.items():
    os.environ.setdefault(_name, _value)
_SERVER_DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1", "MLFLOW_HTTP_REQUEST_TIMEOUT": "4"}


def wait_briefly_for_mlflow() -> None:
    """Make this process and its children give up sooner, as suits one that polls anyway."""
    for name, value in _SERVER_DEFAULTS.items():
        if os.environ.get(name) == _CLIENT_DEFAULTS[name]:
            os.environ[name] = value


def tracking_uri(settings: Settings) -> str:
    return settings.mlflow_uri or f"sqlite:///{settings.folder('mlflow') / 'mlflow.db'}"


@dataclass(frozen=True)
class Version:
    number: str
    experiment_id: str
    run_id: str
    created: datetime
    tags: Mapping[str, str]

    @property
    def trained_through(self) -> datetime:
        return datetime.fromisoformat(self.tags["trained_through"])


@dataclass(frozen=True)
class Registry:
    """A spec's registered model. Any method raises `TwotowerError` if MLflow is unreachable."""

    spec: Spec
    settings: Settings

    def aliases(self) -> dict[str, str]:
        """The version that each alias points to."""
        try:
            with self._mlflow(missing="Nothing is registered yet.") as client:
                model = client.get_registered_model(self.spec.name)
        except InputError:
            return {}
        return {alias: str(number) for alias, number in model.aliases.items()}

    def revision(self) -> str | None:
        """What changes whenever the embedded MLflow does, or None. It imports nothing."""
        if self.settings.mlflow_uri:
            return None
        files = sorted(self.settings.folder("mlflow").glob("mlflow.db*"))
        with suppress(FileNotFoundError):  # A journal that has just gone.
            return repr([(file.name, file.stat().st_ctime_ns) for file in files])
        return None

    def resolve(self, alias: str) -> str | None:
        return self.aliases().get(alias)

    def point(self, alias: str, version: str) -> None:
        with self._mlflow() as client:
            client.set_registered_model_alias(self.spec.name, alias, version)

    def version(self, number: str) -> Version:
        with self._mlflow(missing=f"`{self.spec.name}` has no version {number}.") as client:
            found = client.get_model_version(self.spec.name, number)
            run = client.get_run(str(found.run_id)).info
        created = datetime.fromtimestamp(found.creation_timestamp / 1000, UTC)
        return Version(number, run.experiment_id, run.run_id, created, found.tags)

    def exists(self, number: str) -> bool:
        """Whether a version is there: it may have been deleted in MLflow."""
        try:
            self.version(number)
        except InputError:
            return False
        return True

    def signature(self, version: str) -> Signature | None:
        """A release's signature, read without PyTorch; None if the release is unreadable."""
        from twotower_core.release_manifest import MANIFEST, Manifest

        copy = None
        try:
            copy = self.download(version, f"{_RELEASE}/{MANIFEST}")
            return Manifest.read(copy.parent).signature
        except TwotowerError:
            if copy:
                remove(copy)  # So that a repaired original is fetched afresh.
            self.aliases()  # MLflow being down is another matter.
            return None

    def load(self, version: str) -> Release:
        return self._load(version, _RELEASE)

    def load_scored(self, version: str) -> Release:
        """The version's twin, which has not learned from the held-out window."""
        return self._load(version, _SCORED)

    def download(self, version: str, artifact: str) -> Path:
        """A local copy of a file or folder of the version's run."""
        run_id = self.version(version).run_id
        copy = self._copies / f"{version}-{run_id}" / Path(artifact).name
        if not copy.exists():
            with self._mlflow() as client, tempfile.TemporaryDirectory(dir=self._copies) as scratch:
                downloaded = Path(client.download_artifacts(run_id, artifact, scratch))
                with atomic(copy) as draft:
                    downloaded.rename(draft)
        return copy

    def prune_copies(self, keep_versions: set[str]) -> None:
        for copy in self._copies.glob("[0-9]*-*"):
            if copy.name.split("-")[0] not in keep_versions:
                remove(copy)

    def register(self, name: str, model: Path, scored: Path, tags: Mapping[str, str]) -> Version:
        """Make a run and a version from an MLflow model and its twin, once for each run `name`."""
        with self._mlflow() as client:
            run_id = self._run_id(client, name)
            if done := client.search_model_versions(f"run_id = '{run_id}'"):
                return self.version(str(done[0].version))
            client.log_artifacts(run_id, str(model), "model")
            client.log_artifacts(run_id, str(scored), _SCORED)
            if not client.search_registered_models(f"name = '{self.spec.name}'"):
                about = f"Two-tower retrieval. The version with the alias `{CHAMPION}` is live."
                client.create_registered_model(self.spec.name, description=about)
            source = f"{client.get_run(run_id).info.artifact_uri}/model"
            created = client.create_model_version(self.spec.name, source, run_id, dict(tags))
            client.set_terminated(run_id)
        return self.version(str(created.version))

    def log(
        self, run_id: str, params: Mapping[str, object], metrics: Sequence[tuple[str, float, int]]
    ) -> None:
        """Add parameters, and metrics as (name, value, step), to a run."""
        from mlflow.entities import Metric, Param

        now = int(1000 * time.time())
        with self._mlflow() as client:
            client.log_batch(
                run_id,
                [Metric(name.replace("@", "_at_"), value, now, at) for name, value, at in metrics],
                [Param(name, str(value)) for name, value in params.items()],
            )

    def params(self, version: str) -> dict[str, str]:
        """The parameters of a version's run."""
        run_id = self.version(version).run_id
        with self._mlflow() as client:
            return dict(client.get_run(run_id).data.params)

    def add_trial(self, name: str, tags: Mapping[str, str], seconds: float, *, failed: bool) -> str:
        """Make a finished run in the experiment of trials, and give its id."""
        ended = int(1000 * time.time())
        with self._mlflow() as client:
            experiment = self._experiment_id(client, self.trials_experiment)
            run = client.create_run(experiment, ended - int(1000 * seconds), dict(tags), name)
            client.set_terminated(run.info.run_id, "FAILED" if failed else "FINISHED", ended)
        return str(run.info.run_id)

    @property
    def trials_experiment(self) -> str:
        return f"{self.spec.name} trials"  # No spec's name has a space.

    def attach(self, run_id: str, file: Path) -> None:
        with self._mlflow() as client:
            client.log_artifact(run_id, str(file))

    def describe(self, version: str, description: str, tags: Mapping[str, str]) -> None:
        """Say something of a version where people see it: on its page and on its run's."""
        run_id = self.version(version).run_id
        with self._mlflow() as client:
            client.update_model_version(self.spec.name, version, description)
            client.set_tag(run_id, "mlflow.note.content", description)
            for key, value in tags.items():
                client.set_model_version_tag(self.spec.name, version, key, value)

    def _load(self, version: str, artifact: str) -> Release:
        from twotower_core.release import Release

        copy = self.download(version, artifact)
        try:
            return Release.load(copy)
        except TwotowerError as error:
            remove(copy)  # So that a repaired original is fetched afresh.
            raise TwotowerError(f"Version {version} of `{self.spec.name}`: {error}") from error

    def _experiment_id(self, client: MlflowClient, name: str) -> str:
        if experiment := client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        return client.create_experiment(name, self._artifact_store)

    def _run_id(self, client: MlflowClient, name: str) -> str:
        experiment_id = self._experiment_id(client, self.spec.name)
        earlier = client.search_runs([experiment_id], f"tags.`{_RUN_TAG}` = '{name}'")
        run = (
            earlier[0]
            if earlier
            else client.create_run(experiment_id, None, {_RUN_TAG: name}, name)
        )
        return str(run.info.run_id)

    @property
    def _artifact_store(self) -> str | None:
        """Where a new experiment keeps its files. A server has its own place for them."""
        if not self.settings.mlflow_uri:
            return self.settings.folder("mlflow", "artifacts").as_uri()
        if self.settings.mlflow_uri.startswith(("http", "databricks")):
            return None
        folder = self.settings.storage("mlflow", "artifacts")
        return folder.path.as_uri() if folder.path else folder.locate()

    @property
    def _copies(self) -> Path:
        return self.settings.folder("releases", self.spec.slug)

    @cached_property
    def _client(self) -> MlflowClient:
        from mlflow import MlflowClient

        uri = tracking_uri(self.settings)
        # The first client creates the tables, and two doing so at once would collide.
        with lock(self.settings.folder("mlflow") / "schema.lock"):
            client = MlflowClient(uri, uri)
            client.search_registered_models(max_results=1)
            if not self.settings.mlflow_uri:
                _follow_move(self.settings.folder("mlflow"))
        return client

    @contextmanager
    def _mlflow(self, missing: str | None = None) -> Iterator[MlflowClient]:
        try:
            yield self._client
        except TwotowerError:
            raise
        except Exception as error:  # MLflow lets its stores' and transports' errors through.
            if missing and getattr(error, "error_code", "") == "RESOURCE_DOES_NOT_EXIST":
                raise InputError(missing) from None
            raise TwotowerError(f"MLflow failed: {error}") from None


def _follow_move(folder: Path) -> None:
    """Correct the absolute paths of MLflow's artifacts, if the home was moved or copied."""
    mark, now = folder / "artifacts-uri", (folder / "artifacts").as_uri()
    before = mark.read_text() if mark.exists() else None
    if before not in (None, now):
        with closing(sqlite3.connect(folder / "mlflow.db", timeout=60)) as database, database:
            for table, column in _ARTIFACT_COLUMNS:
                database.execute(
                    f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (before, now)
                )
    if before != now:
        write_text(mark, now)
