"""Computing the features of a market and putting them in Feast."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from datetime import UTC, datetime

import polars as pl

from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.data.market import Market
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.definitions import register
from twotower_features.journal.journal import Journal
from twotower_features.materialization.pinned_views import pinning
from twotower_features.materialization.rolling_window import expired_events
from twotower_features.materialization.rows import history_rows, item_rows, profile_rows
from twotower_features.materialization.writer import NEWEST_EVENT, writing
from twotower_features.offline import OfflineTable
from twotower_features.online.connection import open_database
from twotower_features.online.layout import THROUGH, Layout, is_history, view_keys
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING, USER_HISTORY


@dataclass(frozen=True)
class Materialized:
    users: int  # How many had a row written or removed in the views that Feast knows.
    items: int
    online: bool  # False for a backfill: a later cutoff is live, so only the offline store changed.


def materialize(
    market: Market,
    settings: Settings,
    cutoff: datetime,
    progress: Progress = unwatched,
    *,
    others: Sequence[Market] = (),
    frozen: Sequence[Signature] = (),
) -> Materialized:
    """Store the features as they stood just before `cutoff`, stamped with it.

    Feast's views follow `market`. `others` are the same tables under the signatures of kept
    releases, whose users' features stay fresh too. `frozen` are kept signatures under which the
    tables cannot be read: a view that only they need stays as it is. Any other's is dropped.

    Erased users and retracted events are left out. If it is interrupted, run it again.
    """
    spec, journal = market.spec, Journal(market.spec, settings)
    with writing(spec, settings) as writer:
        online = writer.is_newest(USER_HISTORY, cutoff)
        sources = _sources([market, *others] if online else [market], settings, cutoff)
        market = next(iter(sources.values()))
        kept = [*(other.spec.signature for other in others), *frozen]
        has_events = not market.dataset.events.is_empty()
        histories = {key: source for key, source in sources.items() if is_history(key)}
        expired = expired_events(writer.repo, histories, journal, save=online)
        if not online:
            expired = expired.filter((pl.col("time") < cutoff).fill_null(True))

        pinned = pinning(writer, spec.signature, kept, sources, expired, cutoff, progress)
        with pinned if online else nullcontext():
            user_rows = history_rows(market, expired), profile_rows(market)
            users = [writer.update(rows, cutoff, online, progress) for rows in user_rows]
        end = market.end if has_events else to_micros(cutoff)
        items = [writer.update(rows, cutoff, online, progress) for rows in item_rows(market, end)]
        for view in (USER_EMBEDDING, ITEM_EMBEDDING):
            OfflineTable(writer.repo, view).conform()
        register(spec, settings)
        if online:
            stored = filter(is_history, Layout.read(writer.database).views)
            all_fresh = all(key in histories for key in stored)
            journal.settle(list(histories.values()) if all_fresh else [])
            writer.note(NEWEST_EVENT, to_datetime(end - 1).isoformat() if has_events else "")
            writer.note(THROUGH, cutoff.astimezone(UTC).isoformat())
            journal.leave_sqlite()
    return Materialized(pl.concat(users).n_unique(), pl.concat(items).n_unique(), online)


def materialized_through(spec: Spec, settings: Settings) -> datetime | None:
    """The cutoff of the last materialization that was completed online."""
    return _noted_time(spec, settings, THROUGH)


def newest_event(spec: Spec, settings: Settings) -> datetime | None:
    """The newest event of the last materialization that was completed online, if it was noted."""
    return _noted_time(spec, settings, NEWEST_EVENT)


def _noted_time(spec: Spec, settings: Settings, name: str) -> datetime | None:
    noted = open_database(spec, settings, timeout_s=2).note(name)
    return datetime.fromisoformat(noted) if noted else None


def _sources(markets: Sequence[Market], settings: Settings, cutoff: datetime) -> dict[str, Market]:
    """For each view's key, the first market that has it, less later and withheld events."""
    sources: dict[str, Market] = {}
    for market in markets:
        if new := [key for key in view_keys(market.spec.signature) if key not in sources]:
            sources |= dict.fromkeys(new, _as_of(market, cutoff, Journal(market.spec, settings)))
    return sources


def _as_of(market: Market, cutoff: datetime, journal: Journal) -> Market:
    """The market less later and withheld events; the same object if it has none."""
    dataset = market.dataset
    if (dataset.events["time"] >= cutoff).any():
        dataset = dataset.before(cutoff)
    dataset = journal.withhold(dataset)
    return market if dataset is market.dataset else replace(market, dataset=dataset)
