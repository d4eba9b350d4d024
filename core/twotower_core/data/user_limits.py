"""Limits on how much one user counts, so that a bot or a shared account cannot steer a model.

They apply to training, popularity and evaluation. A user's own history always stays whole.
"""

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.data.clock import DAY
from twotower_core.data.event_log import EventLog
from twotower_core.ragged import offsets_of, owners_of, ranges

MOMENTS_A_DAY = 100  # Distinct times at which a user's events count, in one UTC day.
REPEATS_A_DAY = 3  # Of one kind of event with one item.

# A user's sessions in a set are thinned to the largest of these.
SHARE_OF_OTHERS = 0.02
TIMES_THE_MEDIAN = 5
LEAST_CAP = 10


def within_daily_limits(log: EventLog) -> Bools:
    """Whether each event is within its user's limits for the day. Later events change nothing."""
    day = log.time // DAY
    begins = np.ones(len(day) + 1, bool)
    begins[1:-1] = day[1:] != day[:-1]
    begins[log.offsets] = True
    starts = np.flatnonzero(begins)
    busy = np.flatnonzero(np.diff(starts) > REPEATS_A_DAY)
    lengths = np.diff(starts)[busy]
    at = ranges(starts[busy], lengths)

    columns = {"time": log.time[at], "item": log.item[at], "kind": log.weight[at]}
    events = pl.DataFrame({"day": owners_of(offsets_of(lengths)), **columns})
    events = events.with_columns(moment=pl.col("time").rle_id())
    counts = (pl.col("moment") - pl.col("moment").first().over("day") < MOMENTS_A_DAY) & (
        pl.int_range(pl.len()).over("day", "item", "kind") < REPEATS_A_DAY
    )
    within = np.ones(len(day), bool)
    within[at] = events.select(counts).to_series().to_numpy()
    return within


def fair_share(users: Ints) -> Ints:
    """The positions to keep of some sessions, given their users: outliers' are evenly thinned."""
    counts = np.bincount(users)
    others = np.sort(counts[counts > 0])[:-1]
    typical = np.median(others) if len(others) else 0
    cap = int(max(SHARE_OF_OTHERS * others.sum(), TIMES_THE_MEDIAN * typical, LEAST_CAP))
    kept = np.ones(len(users), bool)
    for user in np.flatnonzero(counts > cap):  # There are at most 51 such users.
        own = np.flatnonzero(users == user)
        kept[own] = False
        kept[thinned(own, cap)] = True
    return np.flatnonzero(kept)


def thinned(rows: Ints, most: int) -> Ints:
    """At most so many of some rows, evenly spaced."""
    return rows if len(rows) <= most else rows[np.linspace(0, len(rows) - 1, most).astype(int)]
