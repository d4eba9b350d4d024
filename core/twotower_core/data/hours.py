"""Weekly opening hours, as a bit for each minute of each distinct timetable."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import MINUTES_IN_WEEK, minute_of_week, zones_at

_TIMETABLES_AT_ONCE = 2048


@dataclass(frozen=True)
class OpeningHours:
    zones: list[str]
    zone: Ints  # For each item.
    timetable: Ints  # For each item.
    bits: NDArray[np.uint8]  # [minute of week // 8, timetable]

    @classmethod
    def of(cls, hours: pl.Series, lat: Floats, lon: Floats, default_zone: str) -> Self:
        always = [{"opens": 0, "closes": MINUTES_IN_WEEK}]
        items = hours.fill_null(pl.Series([always], dtype=hours.dtype)).to_frame("shifts")
        distinct = items.unique(maintain_order=True).with_row_index("timetable")
        timetable = items.join(distinct, on="shifts", maintain_order="left")["timetable"]
        bits = [_bits(part["shifts"]) for part in distinct.iter_slices(_TIMETABLES_AT_ONCE)]
        return cls(
            *zones_at(lat, lon, default_zone),
            timetable.cast(pl.Int32).to_numpy(),
            np.ascontiguousarray(np.concatenate(bits).T),
        )

    def is_open(self, time: Ints, rows: Ints) -> Bools:
        """`[times, rows]`: whether each item is open, by the clocks where it stands."""
        zone, timetable = self.zone[rows], self.timetable[rows]
        is_open = np.empty((len(time), len(rows)), bool)
        present = np.flatnonzero(np.bincount(zone))
        for position in present:
            here = slice(None) if len(present) == 1 else zone == position
            minute = minute_of_week(time, self.zones[position])[:, None]
            is_open[:, here] = self.bits[minute >> 3, timetable[here]] & (1 << (minute & 7))
        return is_open


def _bits(timetables: pl.Series) -> NDArray[np.uint8]:
    shifts = timetables.to_frame("shift").with_row_index().explode("shift").drop_nulls()
    row, opens, closes = shifts.unnest("shift").select("index", "opens", "closes").to_numpy().T
    changes = np.zeros((len(timetables), 2 * MINUTES_IN_WEEK + 1), np.int8)
    np.add.at(changes, (row, opens), 1)
    np.add.at(changes, (row, closes), -1)
    two_weeks = changes[:, :-1].cumsum(axis=1, dtype=np.int8).reshape(len(timetables), 2, -1)
    return np.packbits(two_weeks.any(axis=1), axis=1, bitorder="little")
