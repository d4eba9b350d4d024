"""Staging a commit: from the stored tables and the user's files to the tables that follow."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import polars as pl

from twotower_core.data.clock import to_datetime
from twotower_core.data.dataset import EVENTS, columns_of, conform
from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.runtime.executor import Executor, in_process
from twotower_core.runtime.storage import Storage
from twotower_core.spec import Spec
from twotower_core.spec.tables import Items, Users
from twotower_features.ingest.assembly import Assembly
from twotower_features.ingest.chunks import ChunkReader, Cleaner, MisreadError
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.personal import personal_columns
from twotower_features.ingest.reading_plan import ReadingPlan
from twotower_features.ingest.rejects import IdTest, Rejects, settle
from twotower_features.ingest.sections import sections
from twotower_features.ingest.tables.events import category_columns, clean_events, event_assembly
from twotower_features.ingest.tables.items_and_users import ItemTable, clean_users, user_assembly
from twotower_features.ingest.witnesses import Witnesses
from twotower_features.journal.entries import entry_table
from twotower_features.journal.journal import Journal
from twotower_features.store.catalogue import StoredCatalogue
from twotower_features.store.files import load, save
from twotower_features.store.manifest import StoredTables
from twotower_features.store.merge import Change
from twotower_features.store.spill import Spill
from twotower_features.store.states import STORED, EventRules, State, in_state, profile_rules
from twotower_features.store.table import StoredTable, spilled
from twotower_features.store.tally import Tally


class NewRows(NamedTuple):
    plan: ReadingPlan
    spills: list[Spill]
    witnesses: Witnesses  # Of all the table's files.


@dataclass
class Update:
    """One reading of a spec's tables, which writes new files and changes none."""

    spec: Spec
    known: StoredTables
    storage: Storage
    commit: int
    journal: Journal | None = None
    frames: Mapping[str, Any] = field(default_factory=dict)  # These stand in for files, by path.
    cutoff: datetime | None = None  # With one, nothing may be `known`.
    quick: bool = False  # A database is asked only for its new rows.
    executor: Executor = in_process

    listed: Rejects = field(default_factory=Rejects)  # Those of the rows read that were set aside.
    unread: dict[str, list[str] | None] = field(default_factory=dict)  # By table: origins, or all.
    _loaders: list[Loader] = field(default_factory=list)
    _missed_erasures: bool = False  # Some were made elsewhere, or were interrupted.

    def staged(self) -> StoredTables:
        try:
            return self._staged()
        finally:
            self.listed.list_rows_of(e for loader in self._loaders for e in loader.rejects.entries)

    def is_erased(self, users: pl.Series) -> pl.Series:
        return (
            self.journal.erased(users) if self.journal else pl.repeat(False, len(users), eager=True)
        )

    def _staged(self) -> StoredTables:
        spec, had = self.spec, (bool(self.known.catalogue), bool(self.known.users))
        if had != tuple(name in sections(spec) for name in ("items", "users")):
            self.known = StoredTables()  # A table has come or gone, so all are read again.
        known, erasures = self.known, self.journal.erasures() if self.journal else 0
        self._missed_erasures = erasures != known.erasures
        catalogue = self._catalogue(spec.items) if spec.items and spec.items.path else None
        users = self._users(spec.users) if spec.users and spec.users.path else None
        events, retractions = self._events(catalogue)
        before, after = (
            [each and each.shards for each in tables]
            for tables in ((known.events, known.users), (events, users))
        )
        commits = known.commits if before == after else self._commits
        return StoredTables(
            # An erased user leaves no mark, so nothing can build on the earlier commits.
            commits=(self.commit,) if self._missed_erasures else commits,
            events=events,
            users=users,
            catalogue=catalogue,
            erasures=erasures,
            retractions=retractions,
        )

    def _catalogue(self, items: Items) -> StoredCatalogue:
        known = self.known.catalogue
        catalogue = StoredCatalogue.current(known, self._loader(), items, self.storage, self.commit)
        self.unread["items"] = None if catalogue is known else []
        return catalogue

    def _users(self, users: Users) -> StoredTable:
        known = self.known.users or StoredTable()
        schema = columns_of({"user": pl.String()}, users.feature_columns)
        found = self._read(
            known, user_assembly(self._loader(), users), partial(clean_users, users), schema
        )
        change = Change(self.storage, self._commits, Tally.of_profiles, rules=profile_rules)
        return self._changed(known, found, change)

    def _events(self, catalogue: StoredCatalogue | None) -> tuple[StoredTable, str]:
        """The events, and a digest of the retractions that they follow."""
        spec, events, known = self.spec, self.spec.events, self.known
        listing = catalogue.read(self.storage) if catalogue else None
        found = self._read(
            known.events,
            event_assembly(self._loader(), events),
            partial(clean_events, events, listing, self.cutoff),
            columns_of(EVENTS, events.feature_columns),
            category_columns(events),
        )
        precision = found.plan.sources.precision(spec.timezone)
        retractions = self.journal.retractions() if self.journal else entry_table([])
        members = [precision.unit, *retractions["member"].sort()]
        digest = hashlib.sha256(repr(members).encode()).hexdigest() if len(retractions) else ""
        doubts = []
        if digest != known.retractions:
            doubts += [
                pl.col("user").is_in(retractions["user"].implode()),
                in_state(State.RETRACTED),
            ]
        if listing and known.catalogue and catalogue != known.catalogue:
            doubts += _relisted(known.catalogue.read(self.storage), listing)
        change = Change(
            self.storage,
            self._commits,
            partial(Tally.of_events, by_item=not listing),
            in_doubt=tuple(doubts),
            rules=EventRules(spec.signature, listing, retractions, precision),
        )
        return self._changed(known.events, found, change), digest

    def _read(
        self,
        known: StoredTable,
        assembly: Assembly,
        clean: Cleaner,
        schema: Mapping[str, pl.DataType],
        categories: Collection[str] = (),
    ) -> NewRows:
        """What is new of a table, or an `InputError` if too little of all its rows is sound."""
        key, listed = assembly.key, len(self.listed.entries)
        plan = ReadingPlan.of(assembly, known.sources, categories, quick=self.quick)
        witnesses = Witnesses(load(self.storage, known.witnesses)).only_from(plan.unread)
        reader = ChunkReader(plan, witnesses, clean, self.is_erased, self.listed)
        try:
            spills = self._spilled(reader, schema)
        except MisreadError:
            del self.listed.entries[listed:]
            outdated = known.sources.model_copy(update={"recipe": ""})
            plan = ReadingPlan.of(assembly, outdated, categories, quick=False)
            reader = replace(reader, plan=plan, may_start_over=False)
            spills = self._spilled(reader, schema)
        self.unread[key] = None if plan.batches is None else list(plan.unread)
        sound, set_aside = plan.sources.rows, plan.sources.set_aside
        if self.cutoff and key == "events" and not (sound or set_aside):
            path = without_credentials(assembly.source.path)
            raise InputError(f"{path} has no events before {self.cutoff}.")
        settle(key, assembly.source, set_aside, sound)
        return NewRows(plan, spills, reader.witnesses)

    def _spilled(self, reader: ChunkReader, schema: Mapping[str, pl.DataType]) -> list[Spill]:
        # The first is empty. It gives the table its columns even if every user is erased.
        chunks = chain([pl.DataFrame()], reader.chunks())
        return spilled(
            (conform(rows, {**schema, **STORED}, {}) for rows in chunks), self.storage, self.commit
        )

    def _changed(self, known: StoredTable, found: NewRows, change: Change) -> StoredTable:
        plan, erased = found.plan, []
        if self._missed_erasures and known.tally:
            erased = _erased_among(known, self.storage, self.is_erased)
        if plan.batches is None and not (erased or change.in_doubt):
            return known
        stale = pl.col("origin").is_in([*plan.stale.values()]) if plan.stale else None
        if stale is not None and plan.since is not None:
            stale &= pl.col("time") >= to_datetime(plan.since)
        order = [number for _, number in sorted(plan.sources.origins.items())]
        change = replace(change, erased=erased, stale=stale, origins=order)

        files = known.sources.files.values()
        kept = sum(file.rows for file in files if all(each in plan.unread for each in file.origins))
        table = known.changed(
            change, found.spills, self.executor, kept / max(known.sources.rows, 1)
        )
        table = _witnessed(table, found.witnesses, change)
        return table.model_copy(update={"sources": plan.sources})

    @property
    def _commits(self) -> tuple[int, ...]:
        return self.known.commits_with(self.commit)

    def _loader(self) -> Loader:
        spec = self.spec
        self._loaders.append(
            Loader(spec.folder, spec.timezone, self.frames, personal_columns(spec))
        )
        return self._loaders[-1]


def without_users(
    tables: StoredTables, users: Sequence[str], storage: Storage, commit: int
) -> StoredTables:
    """The tables with no trace of some users in any file."""
    commits = tables.commits_with(commit)

    def purged(table: StoredTable, change: Change) -> StoredTable:
        witnesses = Witnesses(load(storage, table.witnesses))
        return _witnessed(table.changed(change, [], in_process), witnesses, change)

    count = partial(Tally.of_events, by_item=not tables.catalogue)
    events = purged(tables.events, Change(storage, commits, count, users))
    profiles = tables.users and purged(
        tables.users, Change(storage, commits, Tally.of_profiles, users)
    )
    return tables.model_copy(update={"commits": commits, "events": events, "users": profiles})


def _witnessed(table: StoredTable, witnesses: Witnesses, change: Change) -> StoredTable:
    rows = witnesses.without_users(change.erased).rows
    name = save(change.storage, change.commits[-1], rows) if len(rows) else None
    return table.model_copy(update={"witnesses": name})


def _erased_among(table: StoredTable, storage: Storage, is_erased: IdTest) -> list[str]:
    users = (shard.read(storage, columns=["user"])["user"].unique() for shard in table.shards)
    return [user for each in users for user in each.filter(is_erased(each))]


def _relisted(before: ItemTable, now: ItemTable) -> list[pl.Expr]:
    """The test of whether a row's item has joined or left the catalogue, if any has."""
    pairs = (before.items["id"], now.items["id"]), (before.left_out.unique(), now.left_out.unique())
    ids = pl.concat(both.filter(both.is_unique()) for both in map(pl.concat, pairs))
    return [pl.col("item").is_in(ids.implode())] if len(ids) else []
