"""Computing the features of a market and putting them in Feast."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from datetime import UTC, datetime

import polars as pl

from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.data.dataset import EVENT_KEY
from twotower_core.errors import TwotowerError
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.definitions import register
from twotower_features.journal.journal import EventsOf, Journal
from twotower_features.materialization.changes import Computation
from twotower_features.materialization.pinned_views import pinning
from twotower_features.materialization.plans import Planner
from twotower_features.materialization.rolling_window import RollingWindow
from twotower_features.materialization.writer import NEWEST_EVENT, writing
from twotower_features.online.connection import open_database
from twotower_features.online.layout import THROUGH, Layout, is_history, view_keys
from twotower_features.store.market import StoredMarket
from twotower_features.time_precision import Precision
from twotower_features.user_ranges import UserRange
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING, USER_HISTORY


@dataclass(frozen=True)
class Materialized:
    users: int  # The most rows that were written or removed in one of the views that Feast knows.
    items: int
    online: bool  # False for a backfill: a later cutoff is live, so only the offline store changed.


def materialize(
    market: StoredMarket,
    settings: Settings,
    cutoff: datetime,
    progress: Progress = unwatched,
    *,
    others: Sequence[StoredMarket] = (),
    frozen: Sequence[Signature] = (),
) -> Materialized:
    """Store the features as they stood just before `cutoff`, stamped with it.

    Feast's views follow `market`. `others` are the same tables under the signatures of kept
    releases, whose users' features stay fresh too. `frozen` are kept signatures under which the
    tables cannot be read: a view that only they need stays as it is. Any other's is dropped.

    Only the users whom the store has seen change are computed. If it is interrupted, run it again.
    """
    spec, journal = market.spec, Journal(market.spec, settings)
    with writing(spec, settings) as writer:
        if journal.erasures() != market.tables.erasures:
            raise TwotowerError("A user was erased during this run. Repeat it from `validate`.")
        online = writer.is_newest(USER_HISTORY, cutoff)
        sources = _sources([market, *others] if online else [market], cutoff)
        market = next(iter(sources.values()))
        kept = [*(other.spec.signature for other in others), *frozen]
        histories = {key: source for key, source in sources.items() if is_history(key)}
        window = RollingWindow(writer, histories, journal, None if online else to_micros(cutoff))
        plan = Planner(writer, window, cutoff, online)
        own = plan.history(market), plan.profile(market)
        extra = {
            key: (plan.history if is_history(key) else plan.profile)(source, key)
            for key, source in sources.items()
            if key not in view_keys(spec.signature)
        }
        if online:
            window.follow(
                _touched(market, [own[0], *(extra[key] for key in histories if key in extra)])
            )

        pinned = pinning(writer, spec.signature, kept, sources, extra, cutoff, progress)
        with pinned if online else nullcontext():
            users = [writer.update(each, cutoff, online, progress) for each in own]
        items = [writer.update(each, cutoff, online, progress) for each in plan.items(market)]
        for view in (USER_EMBEDDING, ITEM_EMBEDDING):
            writer.offline.table(view).conform()
        register(spec, settings)
        if online:
            stored = filter(is_history, Layout.read(writer.database).views)
            all_fresh = all(key in histories for key in stored)
            journal.settle(list(map(_for_journal, histories.values())) if all_fresh else [])
            writer.note(NEWEST_EVENT, to_datetime(market.end - 1).isoformat() if market.end else "")
            writer.note(THROUGH, cutoff.astimezone(UTC).isoformat())
            journal.leave_sqlite()
    return Materialized(max(users), max(items), online)


def materialized_through(spec: Spec, settings: Settings) -> datetime | None:
    """The cutoff of the last materialization that was completed online."""
    return _noted_time(spec, settings, THROUGH)


def newest_event(spec: Spec, settings: Settings) -> datetime | None:
    """The newest event of the last materialization that was completed online, if it was noted."""
    return _noted_time(spec, settings, NEWEST_EVENT)


def _noted_time(spec: Spec, settings: Settings, name: str) -> datetime | None:
    noted = open_database(spec, settings, timeout_s=2).note(name)
    return datetime.fromisoformat(noted) if noted else None


def _sources(markets: Sequence[StoredMarket], cutoff: datetime) -> dict[str, StoredMarket]:
    """For each view's key, the first market that has it, less later events."""
    sources: dict[str, StoredMarket] = {}
    for market in markets:
        if new := [key for key in view_keys(market.spec.signature) if key not in sources]:
            sources |= dict.fromkeys(new, market.before(to_micros(cutoff)))
    return sources


def _touched(market: StoredMarket, histories: Sequence[Computation]) -> Sequence[UserRange]:
    """Ranges that do not overlap, and that hold every user of whom some history is computed."""
    if len(histories) == 1:
        return histories[0].ranges
    if not all(each.is_partial for each in histories):
        return market.shards
    ids = [users.only for each in histories for users in each.ranges if users.only is not None]
    touched = pl.concat([pl.Series("user", dtype=pl.String), *ids]).unique().to_frame()
    own = (touched.filter(shard.holds()).to_series() for shard in market.shards)
    return [UserRange.of(each) for each in own if len(each)]


def _for_journal(market: StoredMarket) -> tuple[Signature, Precision, EventsOf]:
    return (
        market.spec.signature,
        market.precision,
        lambda ids: market.events(UserRange.of(ids), EVENT_KEY),
    )
