"""When a live event and a row of the tables are the same event, though their times differ.

An export often keeps whole seconds, minutes or days of a time that was sent in full, and a client
may send whole seconds of a time that the tables keep in full.
"""

from dataclasses import dataclass
from datetime import datetime, time
from functools import lru_cache
from typing import Self
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.data.clock import DAY, MINUTE, SECOND, to_datetime, to_micros

_QUARTER_HOUR = 15 * MINUTE  # Every zone's days begin on one.


@dataclass(frozen=True, slots=True)
class Precision:
    """How exactly the tables give times: to the second, the minute or the local day."""

    unit: int = SECOND
    timezone: str = "UTC"

    @classmethod
    def of(cls, times: pl.Series, timezone: str) -> Self:
        """The coarsest precision that all these times have."""
        micros = times.drop_nulls().dt.epoch("us").to_numpy()
        if not len(micros) or (micros % MINUTE).any():
            return cls(SECOND, timezone)
        if (micros % _QUARTER_HOUR).any():
            return cls(MINUTE, timezone)
        distinct = pl.Series(micros).unique().to_numpy()
        return cls(DAY if (_day_starts(distinct, timezone) == distinct).all() else MINUTE, timezone)

    def floor(self, times: Ints) -> Ints:
        """The earliest times that the tables may give to events that happened at these."""
        return _day_starts(times, self.timezone) if self.unit == DAY else times - times % self.unit

    def matches(
        self, live_keys: Ints, live_times: Ints, held_keys: Ints, held_times: Ints
    ) -> tuple[Bools, Bools]:
        """Which live events are among the held ones, and which held ones among the live.

        A key stands for all but the time of an event.
        """
        order = np.lexsort((live_times, live_keys))
        keys, times = live_keys[order], live_times[order]
        # The held time lies between these two, and is neither.
        after = _day_starts(times, self.timezone) - 1 if self.unit == DAY else times - self.unit
        before = times + SECOND
        held = held_keys + 1j * held_times  # Complex numbers order by real, then imaginary part.
        first = (keys + 1j * before).searchsorted(held, side="right")
        stop = (keys + 1j * after).searchsorted(held, side="left")
        is_live, is_held = first < stop, np.empty(len(order), bool)
        begun, ended = (np.bincount(at[is_live], minlength=len(order) + 1) for at in (first, stop))
        is_held[order] = (begun - ended).cumsum()[:-1] > 0
        return is_held, is_live


def _day_starts(times: Ints, timezone: str) -> Ints:
    """When each time's local day began. With daylight saving a day may have 23 or 25 hours."""
    quarters = times // _QUARTER_HOUR
    distinct = np.unique(quarters)
    starts = np.array([_day_start(quarter, timezone) for quarter in distinct.tolist()], np.int64)
    return starts[distinct.searchsorted(quarters)]


@lru_cache(maxsize=4096)
def _day_start(quarter: int, timezone: str) -> int:
    zone = ZoneInfo(timezone)
    day = to_datetime(quarter * _QUARTER_HOUR).astimezone(zone).date()
    return to_micros(datetime.combine(day, time(), zone))
