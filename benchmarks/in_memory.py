"""Between the event store and datasets that fit in memory, for measuring one step on its own."""

from dataclasses import dataclass, field

import polars as pl

from twotower_core.data.dataset import Dataset, conform
from twotower_core.data.market import Market
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.export import trial_export
from twotower_features.ingest.reading_plan import ReadingPlan
from twotower_features.ingest.rejects import Notes
from twotower_features.ingest.source_files import SourceFile, SourceFiles, Times
from twotower_features.ingest.witnesses import Witnesses
from twotower_features.journal.journal import Journal
from twotower_features.store.catalogue import StoredCatalogue
from twotower_features.store.files import load, save
from twotower_features.store.manifest import StoredTables
from twotower_features.store.market import StoredMarket
from twotower_features.store.states import STORED
from twotower_features.store.store import EventStore
from twotower_features.store.table import spilled
from twotower_features.store.update import NewRows, Update
from twotower_features.user_ranges import EVERYONE


def read_market(spec: Spec) -> Market:
    """All of a spec's tables."""
    with trial_export(spec) as export:
        return Market(spec, export.market.part(EVERYONE).dataset)


def stored(market: Market, settings: Settings) -> StoredMarket:
    """Commit a market's tables to the event store, as if they were files that were rewritten."""
    spec, key = market.spec, market.spec.signature.tables_key
    with EventStore.of(spec, settings).using(to_commit=True) as store:
        known, journal = store.committed.get(key) or StoredTables(), Journal(spec, settings)
        commit = store.new_commit(known)
        tables = _CleanUpdate(
            spec, known, store.storage, commit, journal, clean=market.dataset
        ).staged()
        store.commit(store.committed | {key: tables})
    return StoredMarket(spec, store.storage, tables)


@dataclass
class _CleanUpdate(Update):
    clean: Dataset = field(kw_only=True)

    def _catalogue(self, items):
        known, now = self.known.catalogue, self.clean.items
        if known and load(self.storage, known.items).equals(now):
            return known
        names = [save(self.storage, self.commit, each) for each in (now, now.select("id").clear())]
        return StoredCatalogue(
            recipe=None, items=names[0], left_out=names[1], notes=Notes(), joined={}
        )

    def _read(self, known, assembly, clean, schema, categories=()):
        rows = self.clean.events if "time" in schema else self.clean.users.rename({"id": "user"})
        file = SourceFile(version=None, origins={"frame": 0}, rows=len(rows))
        if "time" in schema and len(rows):
            file.times = Times.of(rows, self.spec.timezone)
        plan = ReadingPlan(assembly, SourceFiles(files={"frame": file}), iter(()), [], {"frame": 0})
        rows = rows.filter(~self.is_erased(rows["user"]))
        rows = conform(rows.with_columns(origin=0, row=pl.int_range(pl.len())), schema | STORED, {})
        return NewRows(plan, spilled([rows], self.storage, self.commit), Witnesses())
