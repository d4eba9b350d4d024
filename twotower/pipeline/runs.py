"""A run: one pass through a pipeline, with a folder in which its steps leave their results."""

import json
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl
from pydantic import BaseModel

from twotower.pipeline.move_to_storage import refuse_while_moving
from twotower.pipeline.run_record import RunRecord
from twotower.pipeline.shard_execution import event_store
from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.files import remove
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.store.manifest import StoredTables
from twotower_features.store.market import FeastFeatures, StoredMarket
from twotower_features.store.store import EventStore
from twotower_serving.index.folders import follow_champion
from twotower_serving.registry.promotion_history import promotions
from twotower_serving.registry.versions import Registry

if TYPE_CHECKING:
    from twotower_core.release import Release
    from twotower_serving.index.index import Index
    from twotower_training.loop import TrainedModel

RECORD = "record.json"
WORK, TABLES = "work", "tables"
RUNS_KEPT = 10  # Of each pipeline. Every report stays in MLflow.

RUN_LOCK = "run"  # By which commands that change a spec's data take turns.

_KEPT, _SPEC, _STORED, _TRAINED = "kept.json", "spec.json", "tables.json", "trained"


class _Kept(BaseModel):
    revision: str | None  # MLflow's, when these were read.
    signatures: dict[str, Signature]


def runs_folder(spec: Spec, settings: Settings) -> Storage:
    return settings.storage("runs", spec.slug)


def tables_in_use(spec: Spec, settings: Settings) -> Iterator[StoredTables]:
    """The tables that the runs under way have read."""
    runs = runs_folder(spec, settings)
    for name in runs.names():
        if name.endswith(f"/{_STORED}") and (content := runs.read_if_exists(name)):
            yield StoredTables.model_validate_json(content)


@dataclass
class Run:
    """A run's record and folders, and what its steps share. Use it in a `with` block."""

    spec: Spec
    settings: Settings
    record: RunRecord
    frames: Mapping[str, Any] = field(default_factory=dict)  # In-memory tables, by spec path.
    progress: Progress = unwatched
    _markets: dict[tuple[str, int], StoredMarket] = field(default_factory=dict)
    _releases: dict[tuple[str, bool], Release] = field(default_factory=dict)
    _indexes: dict[tuple[str, str], Index] = field(default_factory=dict)
    _resources: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._resources.close()
        if not (failure or self.storage.path):  # After a failure, it has training's checkpoints.
            remove(self.work)

    @classmethod
    def start(
        cls,
        spec: Spec,
        pipeline: str,
        run_id: str | None = None,
        cutoff: datetime | None = None,
        *,
        local: bool = False,
        accept_changes: bool = False,
    ) -> Self:
        now = datetime.now(UTC)
        if cutoff and (cutoff.tzinfo is None or cutoff > now):
            raise InputError(f"The cutoff {cutoff} should be in the past, and have a time zone.")
        record = RunRecord(
            name=spec.name,
            id=_folder_name(pipeline, run_id or f"{now:%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"),
            pipeline=pipeline,
            started=now,
            cutoff=cutoff,
            local=local,
            accept_changes=accept_changes,
        )
        run = cls(spec, Settings.from_environment(spec), record)
        refuse_while_moving(spec, run.settings)
        run.storage.clear()
        remove(run.folder)
        runs = runs_folder(spec, run.settings)
        earlier = [name for name in runs.children() if name.startswith(f"{pipeline}-")]
        earlier.sort(key=lambda name: runs.modified(f"{name}/{RECORD}") or now)
        for old in earlier[: 1 - RUNS_KEPT]:
            (runs / old).clear()
        run.save()
        (run.storage / WORK).write(_SPEC, spec.without_paths().model_dump_json().encode())
        return run

    @classmethod
    def resume(cls, spec: Spec, pipeline: str, run_id: str) -> Self:
        """A run that another process started, with the spec as it was then, less its paths."""
        settings = Settings.from_environment(spec)
        folder = runs_folder(spec, settings) / _folder_name(pipeline, run_id)
        if (pinned := (folder / WORK).read_if_exists(_SPEC)) is None:
            raise TwotowerError(f"The files of run {run_id} are gone. Repeat it from `validate`.")
        record = RunRecord.model_validate_json(folder.read(RECORD))
        run = cls(Spec.parse(json.loads(pinned), spec.folder), settings, record)
        if not folder.path:
            remove(run.work / _TRAINED)  # Another home may have trained again since.
        return run

    @property
    def key(self) -> str:
        """A name that no other run has, not even an earlier attempt under the same id."""
        return f"{self.record.id}-{int(1000 * self.record.started.timestamp()):x}"

    @property
    def storage(self) -> Storage:
        """The run's record, and in `WORK` the files that one step leaves for another."""
        return runs_folder(self.spec, self.settings) / self.record.id

    @property
    def folder(self) -> Path:
        """That folder if it is on this machine, and otherwise one in the home."""
        return self.storage.path or self.settings.folder("runs", self.spec.slug) / self.record.id

    @property
    def work(self) -> Path:
        """Large files that a step makes on this machine."""
        return self.folder / WORK

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    @property
    def as_of(self) -> datetime:
        """The moment that the run's data describes."""
        return self.record.cutoff or self.record.started

    @cached_property
    def store(self) -> EventStore:
        return event_store(self.spec, self.settings, local=self.record.local)

    @property
    def market(self) -> StoredMarket:
        """The tables under the run's spec."""
        market = self.market_under(self.spec.signature)
        if market is None:
            raise TwotowerError(
                f"The tables of run {self.record.id} are gone. Repeat it from `validate`."
            )
        return market

    def market_under(self, signature: Signature) -> StoredMarket | None:
        """The tables as a release with this signature reads them, if the run has read them so."""
        reading = signature.tables_key, signature.model.history
        if reading not in self._markets:
            folder = self.storage / WORK / TABLES / signature.tables_key
            if (tables := folder.read_if_exists(_STORED)) is None:
                return None
            same = reading == (self.spec.signature.tables_key, self.spec.model.history)
            self._markets[reading] = StoredMarket(
                self.spec if same else self.spec.under(signature),
                self.store.storage,
                StoredTables.model_validate_json(tables),
                self.store.executor,
                FeastFeatures.load(folder),
            )
        return self._markets[reading]

    def keep(self, market: StoredMarket) -> None:
        """Hold on to a reading of the tables for the later steps, whatever the store does next."""
        key = market.spec.signature.tables_key
        folder = self.storage / WORK / TABLES / key
        market.feast.save(folder)
        folder.write(_STORED, market.tables.model_dump_json().encode(), durable=False)
        self.store.keep(market.tables)
        self._markets[key, market.spec.model.history] = market

    def kept_signatures(self) -> dict[str, Signature]:
        """By version, the champion's first: the signatures that stored data must serve now.

        While MLflow is down or unchanged no alias can move, so hourly runs take the last known.
        Otherwise this also takes note of a champion that was moved in MLflow.
        """
        state, revision = self.settings.state(self.spec), self.registry.revision()
        known = None
        if self.record.pipeline == "features" and (stored := state.read_if_exists(_KEPT)):
            known = _Kept.model_validate_json(stored)
        if known and revision and known.revision == revision:
            return known.signatures
        try:
            with promotions(self.registry) as history:
                versions = [*history.kept_versions, *filter(None, [self.record.prepares])]
                if history.history and history.history[-1].by == "mlflow":
                    follow_champion(self.spec, self.settings, history.history[-1].version)
            found = {version: self.registry.signature(version) for version in versions}
        except TwotowerError:
            if not known:
                raise
            return known.signatures
        kept = {version: signature for version, signature in found.items() if signature}
        is_lasting = kept == found and not self.record.prepares
        known = _Kept(revision=revision if is_lasting else None, signatures=kept)
        state.write(_KEPT, known.model_dump_json().encode())
        return kept

    def take_snapshot(self) -> str:
        """Store the catalogue for the spec and for every kept release, and give its name."""
        from twotower_serving.index.snapshots import take_snapshot

        others = filter(None, map(self.market_under, self.kept_signatures().values()))
        backfill = self.record.cutoff is not None
        return take_snapshot(
            self.market, self.settings, self.as_of, [*others], backfill=backfill
        ).name

    @cached_property
    def registry(self) -> Registry:
        return Registry(self.spec, self.settings)

    @cached_property
    def model(self) -> TrainedModel:
        """What the step `train` made."""
        from twotower_training.loop import TrainedModel

        return TrainedModel.load(self.trained)

    @property
    def trained(self) -> Path:
        """The files of `model`, on this machine."""
        return (self.storage / WORK / _TRAINED).local_copy(self.work / _TRAINED)

    @contextmanager
    def training(self) -> Iterator[Path]:
        """Yield the path to make those files at. They replace any of an earlier attempt."""
        stored, folder = self.storage / WORK / _TRAINED, self.work / _TRAINED
        stored.clear()
        remove(folder)
        yield folder
        stored.put_folder(folder)

    def release(self, version: str, *, twin: bool = False) -> Release:
        """A registered release, or its twin from before the held-out window, opened once a run."""
        if (version, twin) not in self._releases:
            load = self.registry.load_scored if twin else self.registry.load
            self._releases[version, twin] = load(version)
        return self._releases[version, twin]

    def index(self, version: str, snapshot: str) -> Index:
        """A version applied to a snapshot, built unless it is already there."""
        from twotower_serving.index.building import build_index
        from twotower_serving.index.milvus import lite
        from twotower_serving.index.snapshots import Snapshot

        if (version, snapshot) not in self._indexes:
            self._resources.enter_context(lite.connect(self.settings))  # So that it starts once.
            release = self.release(version)
            opened = Snapshot.open(self.spec, self.settings, snapshot, release.signature)
            market = self.market_under(release.signature)
            self._indexes[version, snapshot] = build_index(
                self.spec, self.settings, version, release, opened, market, self.progress
            )
        return self._indexes[version, snapshot]

    def save_outcomes(self, method: str, outcomes: pl.DataFrame) -> None:
        """Leave a method's result on each held-out session for the gate."""
        with (self.storage / WORK).writing(f"{method}.parquet", durable=False) as file:
            outcomes.write_parquet(file)

    def outcomes_file(self, method: str) -> Path | bytes:
        """What `save_outcomes` left, as polars reads it."""
        return (self.storage / WORK).path_or_content(f"{method}.parquet")

    def save(self) -> None:
        self.storage.write(RECORD, self.record.model_dump_json().encode())

    def remove_work(self) -> None:
        remove(self.work)
        (self.storage / WORK).clear()


def _folder_name(pipeline: str, run_id: str) -> str:
    return f"{pipeline}-{re.sub(r'[^A-Za-z0-9_-]', '-', run_id)}"
