"""Times are microseconds since 1970 in UTC. This module turns them into local times."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from functools import cache

import numpy as np
import polars as pl
from tzfpy import get_tz

from twotower_core.arrays import Floats, Ints

SECOND = 1_000_000
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR
MINUTES_IN_WEEK = 7 * 24 * 60

# A request for "now" also sees what is stamped this far ahead, since clients' clocks differ.
CLOCK_SKEW = 5 * MINUTE

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_EPOCH_MINUTE_OF_WEEK = 3 * 24 * 60  # 1970 began on a Thursday.
_ZONE_GRID = 1000  # Places are rounded to a thousandth of a degree, about 100 m.


def to_micros(time: datetime) -> int:
    return (time - EPOCH) // timedelta(microseconds=1)


def to_datetime(micros: int) -> datetime:
    return EPOCH + timedelta(microseconds=int(micros))


def to_utc(times: pl.Series, zone: str) -> pl.Series:
    """The times in UTC, where those with no zone are in `zone`.

    One that the clocks showed twice is the first, and one that they skipped is an hour later.
    """
    if isinstance(times.dtype, pl.Datetime) and times.dtype.time_zone:
        return times.dt.convert_time_zone("UTC").dt.cast_time_unit("us")

    def placed(wall: pl.Series) -> pl.Series:
        return wall.dt.replace_time_zone(zone, ambiguous="earliest", non_existent="null")

    wall = times.cast(pl.Datetime("us"))
    local = placed(wall)
    if local.null_count() > wall.null_count():
        local = local.fill_null(placed(wall.dt.offset_by("1h")))
    return local.dt.convert_time_zone("UTC")


def zones_at(lat: Floats, lon: Floats, default: str) -> tuple[list[str], Ints]:
    """The distinct time zones of some places, and each place's position among them."""
    places = np.rint(lat * _ZONE_GRID) + 1j * np.rint(lon * _ZONE_GRID)
    if len(places) == 1:
        return [_zone_at(places[0], default)], np.zeros(1, np.int64)
    distinct, place = np.unique(places, return_inverse=True)
    zones, zone = np.unique([_zone_at(each, default) for each in distinct], return_inverse=True)
    return zones.tolist(), zone[place]


def minute_of_week(time: Ints, zone: str) -> Ints:
    """Minutes since Monday 00:00 on the wall clocks of a zone."""
    changes, offsets = _utc_offsets(zone)
    local = time + offsets[changes.searchsorted(time, side="right")]
    minute: Ints = (local // MINUTE + _EPOCH_MINUTE_OF_WEEK) % MINUTES_IN_WEEK
    return minute


def start_of_day(time: Ints, zone: str) -> Ints:
    """The last midnight at or before each time, on the wall clocks of a zone."""
    changes, offsets = _utc_offsets(zone)
    offset = offsets[changes.searchsorted(time, side="right")]
    midnight = (time + offset) // DAY * DAY
    # The clocks may have changed since then.
    start: Ints = midnight - offsets[changes.searchsorted(midnight - offset, side="right")]
    return start


def local_minutes(time: Ints, zones: Sequence[str], zone: Ints) -> Ints:
    """`minute_of_week` where each time has a zone of its own, as `zones_at` gives them."""
    minutes = np.empty(len(time), np.int64)
    for position, name in enumerate(zones):
        here = zone == position
        minutes[here] = minute_of_week(time[here], name)
    return minutes


def _zone_at(place: complex, default: str) -> str:
    if place != place:  # NaN: the place is unknown.
        return default
    return get_tz(place.imag / _ZONE_GRID, place.real / _ZONE_GRID) or default


@cache
def _utc_offsets(zone: str) -> tuple[Ints, Ints]:
    """When a zone's offset changes until 2100, and the offsets before, between and after."""

    def offset_at(times: Ints) -> Ints:
        utc = pl.Series(times).cast(pl.Datetime("us", "UTC"))
        wall = utc.dt.convert_time_zone(zone).dt.replace_time_zone(None)
        offsets: Ints = wall.dt.epoch("us").to_numpy() - times
        return offsets

    days = np.arange(130 * 365) * DAY
    changing_days = days[:-1][np.diff(offset_at(days)) != 0]
    quarters = changing_days[:, None] + np.arange(0, DAY + 1, 15 * MINUTE)
    times = np.append(0, quarters)
    offsets = offset_at(times)
    changed = np.flatnonzero(np.diff(offsets)) + 1
    return times[changed], offsets[np.append(0, changed)]
