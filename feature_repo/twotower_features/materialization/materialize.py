"""Computing the features of a market and putting them in Feast; pruning them; erasing a user."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from twotower_core.data.clock import to_micros
from twotower_core.data.market import Market
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.definitions import register
from twotower_features.journal.journal import Journal
from twotower_features.journal.precision import precision_of, store_precision
from twotower_features.materialization import embeddings
from twotower_features.materialization.rows import item_rows, user_rows
from twotower_features.materialization.writer import writing
from twotower_features.offline import OfflineTable
from twotower_features.online.connection import open_database
from twotower_features.views import (
    ITEM_EMBEDDING,
    USER_EMBEDDING,
    USER_HISTORY,
    USER_ID,
    all_views,
)

KEPT_SNAPSHOTS = 720  # A month of hourly ones.
KEPT_EMBEDDINGS = 30  # Each of these snapshots has nearly every row.

_THROUGH = "through"


@dataclass(frozen=True)
class Materialized:
    users: int  # How many had a row written or removed.
    items: int
    online: bool  # False for a backfill: a later cutoff is live, so only the offline store changed.


def materialize(
    market: Market, settings: Settings, cutoff: datetime, progress: Progress = unwatched
) -> Materialized:
    """Store the features as they stood just before `cutoff`, stamped with it.

    Erased users and retracted events are left out. If it is interrupted, run it again.
    """
    spec, journal = market.spec, Journal(market.spec, settings)
    with writing(spec, settings) as writer:
        market = _as_of(market, cutoff, journal)
        events = market.dataset.events
        online = writer.is_newest(USER_HISTORY, cutoff)
        if online:
            store_precision(writer.database, precision_of(events["time"], spec.timezone))

        end = market.end if len(events) else to_micros(cutoff)
        users, items = (
            pl.concat([writer.update(rows, cutoff, online, progress) for rows in views]).n_unique()
            for views in (user_rows(market), item_rows(market, end))
        )
        for view in (USER_EMBEDDING, ITEM_EMBEDDING):
            OfflineTable(writer.repo, view).conform()
        register(spec, settings)
        if online:
            journal.settle(events)
            writer.database.set_note(_THROUGH, cutoff.astimezone(UTC).isoformat())
    return Materialized(users, items, online)


def materialized_through(spec: Spec, settings: Settings) -> datetime | None:
    """The cutoff of the last materialization that was completed online."""
    through = open_database(spec, settings, timeout_s=2).note(_THROUGH)
    return datetime.fromisoformat(through) if through else None


def prune(spec: Spec, settings: Settings) -> None:
    """Bound the offline store. Lookups at times before the kept snapshots may become null."""
    with writing(spec, settings) as writer:
        for view in all_views(spec):
            keep = KEPT_EMBEDDINGS if view in (USER_EMBEDDING, ITEM_EMBEDDING) else KEPT_SNAPSHOTS
            OfflineTable(writer.repo, view).fold(keep)


def erase_user(spec: Spec, settings: Settings, user_id: str) -> None:
    """Remove a user from the journal and from every view, and keep them out from now on."""
    with writing(spec, settings) as writer:
        Journal(spec, settings).erase(user_id)
        writer.database.erase(user_id)
        for view in all_views(spec):
            if view.key == USER_ID:
                writer.erase(view, user_id)
        embeddings.erase_from_export(writer.repo, user_id)


def _as_of(market: Market, cutoff: datetime, journal: Journal) -> Market:
    """The market less later and withheld events; the same object if it has none."""
    dataset = market.dataset
    if (dataset.events["time"] >= cutoff).any():
        dataset = dataset.before(cutoff)
    dataset = journal.withhold(dataset)
    return market if dataset is market.dataset else replace(market, dataset=dataset)
