"""Staging a commit: from the stored tables and the user's files to the tables that follow."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from itertools import chain
from typing import Any

import polars as pl

from twotower_core.data.clock import SECOND, to_datetime
from twotower_core.data.dataset import EVENTS, conform
from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.runtime.executor import Executor, in_process
from twotower_core.runtime.storage import Storage
from twotower_core.spec import Spec
from twotower_core.spec.tables import Items, Users
from twotower_features.ingest.chunks import ChunkReader
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.personal import personal_columns
from twotower_features.ingest.rejects import IdTest, Rejects, settle
from twotower_features.ingest.sections import sections
from twotower_features.ingest.tables.events import category_columns, clean_events, event_assembly
from twotower_features.ingest.tables.items_and_users import ItemTable, clean_users, user_assembly
from twotower_features.ingest.witnesses import Witnesses
from twotower_features.journal.entries import entry_table
from twotower_features.journal.journal import Journal
from twotower_features.store.catalogue import StoredCatalogue
from twotower_features.store.files import load, save
from twotower_features.store.manifest import COMMITS_KEPT, StoredTables
from twotower_features.store.merge import Change
from twotower_features.store.spill import Spill
from twotower_features.store.states import STORED, EventRules, State, in_state, profile_rules
from twotower_features.store.table import StoredTable, spilled
from twotower_features.store.tally import Tally
from twotower_features.time_precision import Precision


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
        spec, known = self.spec, self.known
        had = bool(known.catalogue), bool(known.users)
        if had != tuple(name in sections(spec) for name in ("items", "users")):
            known = self.known = StoredTables()  # A table has come or gone: all is read again.
        erasures = self.journal.erasures() if self.journal else 0
        catalogue = self._catalogue(spec.items) if spec.items and spec.items.path else None
        missed = erasures != known.erasures
        users = self._users(spec.users, missed) if spec.users and spec.users.path else None
        events, retractions = self._events(catalogue, missed)
        is_same = events.shards == known.events.shards and (
            (users and users.shards) == (known.users and known.users.shards)
        )
        return StoredTables(
            commits=known.commits if is_same else self._commits,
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

    def _users(self, users: Users, missed_erasures: bool) -> StoredTable:
        known = self.known.users or StoredTable()
        assembly = user_assembly(self._loader(), users)
        reader = ChunkReader(assembly, partial(clean_users, users), self.is_erased, self.listed)
        spills = self._read(reader, known, {"user": pl.String()}, users.feature_columns)
        change = Change(self.storage, self._commits, Tally.of_profiles, rules=profile_rules)
        return self._changed(known, reader, spills, change, missed_erasures)

    def _events(
        self, catalogue: StoredCatalogue | None, missed_erasures: bool
    ) -> tuple[StoredTable, str]:
        """The events, and a digest of the retractions that they follow."""
        spec, known = self.spec, self.known.events
        listing = catalogue.read(self.storage) if catalogue else None
        clean = partial(clean_events, spec.events, listing, self.cutoff)
        assembly, categories = (
            event_assembly(self._loader(), spec.events),
            category_columns(spec.events),
        )
        reader = ChunkReader(assembly, clean, self.is_erased, self.listed, categories)
        spills = self._read(reader, known, EVENTS, spec.events.feature_columns)

        times = reader.sources.times
        precision = Precision(times.precision if times else SECOND, spec.timezone)
        retractions = self.journal.retractions() if self.journal else entry_table([])
        members = [precision.unit, *retractions["member"].sort()]
        digest = hashlib.sha256(repr(members).encode()).hexdigest() if len(retractions) else ""
        doubts = []
        if digest != self.known.retractions:
            doubts += [pl.col("user").is_in(retractions["user"].implode())]
            doubts += [in_state(State.RETRACTED)]
        if listing and self.known.catalogue and catalogue != self.known.catalogue:
            doubts += _relisted(self.known.catalogue.read(self.storage), listing)
        ids, left_out = (listing.items["id"], listing.left_out) if listing else (None, pl.Series())
        change = Change(
            self.storage,
            self._commits,
            partial(Tally.of_events, by_item=not listing),
            in_doubt=pl.any_horizontal(doubts) if doubts else None,
            rules=EventRules(spec.signature, ids, left_out, retractions, precision),
        )
        return self._changed(known, reader, spills, change, missed_erasures), digest

    def _read(
        self,
        reader: ChunkReader,
        known: StoredTable,
        schema: Mapping[str, pl.DataType],
        features: Mapping[str, Any],
    ) -> list[Spill]:
        """What is new of a table, or an `InputError` if too little of all its rows is sound."""
        key, source = reader.assembly.key, reader.assembly.source
        reader.start(
            known.sources, Witnesses(load(self.storage, known.witnesses)), quick=self.quick
        )
        self.unread[key] = None if reader.sources is known.sources else reader.unread
        # The first is empty. It gives the table its columns even if every user is erased.
        found = chain([pl.DataFrame()], reader.chunks())
        chunks = (conform(rows, {**schema, **STORED}, features) for rows in found)
        spills = spilled(chunks, self.storage, self.commit)
        sound = sum(file.rows for file in reader.sources.files.values())
        if self.cutoff and key == "events" and not (sound or reader.sources.set_aside):
            raise InputError(
                f"{without_credentials(source.path)} has no events before {self.cutoff}."
            )
        settle(key, source, reader.sources.set_aside, sound)
        return spills

    def _changed(
        self,
        known: StoredTable,
        reader: ChunkReader,
        spills: list[Spill],
        change: Change,
        missed_erasures: bool,
    ) -> StoredTable:
        sources, erased = reader.sources, []
        if missed_erasures and known.tally:
            erased = _erased_among(known, self.storage, self.is_erased)
        stale = pl.col("origin").is_in(reader.stale) if reader.stale else None
        if stale is not None and reader.since is not None:
            stale &= pl.col("time") >= to_datetime(reader.since)
        origins = sources.origins
        order = {origins[name]: at for at, name in enumerate(sorted(origins))}
        change = replace(change, erased=erased, stale=stale, file_order=order)
        if sources is known.sources and not erased and change.in_doubt is None:
            return known

        files = known.sources.files.values()
        kept = sum(file.rows for file in files if {*file.origins} <= {*reader.unread})
        staying = kept / max(sum(file.rows for file in files), 1)
        table = known.changed(change, spills, self.executor, staying)
        witnesses = reader.witnesses.without_users(erased).rows
        name = save(self.storage, self.commit, witnesses) if len(witnesses) else None
        return table.model_copy(update={"sources": sources, "witnesses": name})

    @property
    def _commits(self) -> tuple[int, ...]:
        return (*self.known.commits, self.commit)[-COMMITS_KEPT:]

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
    commits = (*tables.commits, commit)[-COMMITS_KEPT:]

    def purged(table: StoredTable, change: Change) -> StoredTable:
        witnesses = Witnesses(load(storage, table.witnesses)).without_users(list(users)).rows
        name = save(storage, commit, witnesses) if len(witnesses) else None
        return table.changed(change, [], in_process).model_copy(update={"witnesses": name})

    count = partial(Tally.of_events, by_item=not tables.catalogue)
    events = purged(tables.events, Change(storage, commits, count, users))
    profiles = tables.users and purged(
        tables.users, Change(storage, commits, Tally.of_profiles, users)
    )
    return tables.model_copy(update={"commits": commits, "events": events, "users": profiles})


def _erased_among(table: StoredTable, storage: Storage, is_erased: IdTest) -> list[str]:
    users = (shard.read(storage, columns=["user"])["user"].unique() for shard in table.shards)
    return [user for each in users for user in each.filter(is_erased(each))]


def _relisted(before: ItemTable, now: ItemTable) -> list[pl.Expr]:
    """The test of whether a row's item has joined or left the catalogue, if any has."""
    pairs = (before.items["id"], now.items["id"]), (before.left_out.unique(), now.left_out.unique())
    ids = pl.concat(both.filter(both.is_unique()) for both in map(pl.concat, pairs))
    return [pl.col("item").is_in(ids.implode())] if len(ids) else []
