"""A simulated market that is exported again and again into one home."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

import polars as pl

from twotower.simulator import simulate
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.export import accept_export, read_export, validate_export
from twotower_features.journal.journal import Journal
from twotower_features.store.store import EventStore

START = datetime(2025, 3, 1, tzinfo=UTC)
TIME = pl.col("created_at")


def day(number):
    return START + timedelta(days=number)


@cache
def market():
    return simulate(events=9000, users=300, items=120, cities=2, days=90, end=day(90), shelves=True)


def events(first=0, last=60):
    return market().events.filter(TIME.is_between(day(first), day(last), closed="left"))


def edited(spec=None, **sections):
    """The spec with some keys changed. A dictionary changes those of a section."""
    content = (spec or market().spec).model_dump()
    for name, change in sections.items():
        content[name] = content[name] | change if isinstance(change, dict) else change
    return Spec.parse(content, Path())


def permuted(rows, where=True, column="store_id"):
    ids = rows[column].unique().sort()
    other = pl.col(column).replace(ids, ids.shuffle(seed=1))
    return rows.with_columns(pl.when(where).then(other).otherwise(column).alias(column))


@dataclass
class Series:
    settings: Settings

    @property
    def state(self):
        return self.settings.folder("state", market().spec.slug)

    @property
    def journal(self):
        return Journal(market().spec, self.settings)

    def check(self, spec=None, *, cutoff=None, accept_changes=False, set_aside=True, **tables):
        """Validate the first 60 days, with any table replaced."""
        spec = spec or market().spec
        sound = {name: getattr(market(), name) for name in ("items", "users", "hours", "shelves")}
        tables = sound | {"events": events()} | tables
        frames = {f"{name}.parquet": table for name, table in tables.items()}
        with EventStore.of(spec, self.settings).using(to_commit=True) as store:
            export = read_export(spec, self.settings, store, frames, cutoff, set_aside=set_aside)
            validation = validate_export(
                spec, self.settings, export, cutoff=cutoff, accept_changes=accept_changes
            )
            if not cutoff:
                store.commit({spec.signature.tables_key: export.market.tables})
        return validation

    def run(self, spec=None, **options):
        validation = self.check(spec, **options)
        accept_export(spec or market().spec, self.settings, validation)
        return validation
