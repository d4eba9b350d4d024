"""The split by time: a model learns from events before it, and is scored on sessions from it on.

A session that starts before the split is never scored, even if it ends after it.
"""

import numpy as np

from twotower_core.data.clock import to_datetime
from twotower_core.data.market import Market, ShardedMarket
from twotower_core.data.sessions import Sessions
from twotower_core.data.user_limits import fair_share, thinned
from twotower_core.errors import InputError
from twotower_training.evaluation.ground_truth import GroundTruth

MIN_SESSIONS_TO_LEARN_FROM = 20
_EXAMINED_PER_SCORED = 4  # Leaves room for sessions with nothing in reach.


def default_split(market: ShardedMarket) -> int:
    """The time that holds out nearest to the spec's share of sessions.

    It goes by count, so a stray date cannot move it, and sessions at one time stay together.
    """
    sessions = market.sample.counted_sessions
    time = sessions.requests.time[fair_share(sessions.user)]
    edges = np.flatnonzero(np.diff(time)) + 1
    edges = edges[edges >= MIN_SESSIONS_TO_LEARN_FROM]
    if not len(edges):
        raise InputError(
            f"Too little data to split by time: {len(time):,} session(s) at "
            f"{len(np.unique(time)):,} distinct time(s). Training needs at least "
            f"{MIN_SESSIONS_TO_LEARN_FROM} sessions, and scoring needs later ones. "
            "Export a longer period."
        )
    wanted = len(time) * (1 - market.spec.evaluation.holdout)
    split = int(time[edges[np.abs(edges - wanted).argmin()]])
    scorable(market.sample, split)
    return split


def held_out_users(market: ShardedMarket, since: int) -> Market:
    """Enough users, drawn at random, to give as many sessions from `since` on as are examined."""
    time = market.sample.counted_sessions.requests.time
    wanted = _EXAMINED_PER_SCORED * market.spec.evaluation.sessions
    if (found := int((time >= since).sum())) >= wanted or market.sample_share == 1:
        return market.sample
    return market.gather(min(market.sample_share * wanted / max(found, 1), 1), since)


def held_out(market: Market, since: int) -> Sessions:
    """Sessions from `since` on that chose something in reach, evenly thinned; perhaps none."""
    everything, most = market.counted_sessions, market.spec.evaluation.sessions
    later = np.arange(everything.requests.time.searchsorted(since), len(everything))
    later = later[fair_share(everything.user[later])]
    examined = everything.take(thinned(later, _EXAMINED_PER_SCORED * most))
    in_reach = np.unique(GroundTruth.of(market, examined).session)
    return examined.take(thinned(in_reach[fair_share(examined.user[in_reach])], most))


def scorable(market: Market, since: int) -> Sessions:
    """The `held_out` sessions, or an `InputError` if there are none."""
    sessions = held_out(market, since)
    if not len(sessions):
        raise InputError(
            f"There is nothing to score: no session from {to_datetime(since):%Y-%m-%d %H:%M} UTC "
            "on chose an item in its reach. Check the coordinates, `items.radius_km`, opening "
            "hours, listing dates and groups, or export newer events."
        )
    return sessions
