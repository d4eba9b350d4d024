"""How much, how lately and at what hours each item is chosen, counted over completed UTC days."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import DAY
from twotower_core.data.event_log import EventLog
from twotower_core.data.market import Market
from twotower_core.ragged import owners_of

HALF_LIVES_DAYS = (3.0, 14.0, 60.0, np.inf)
CYCLES_DAYS = (1.0, 1 / 2, 1 / 3, 7.0, 7 / 2)

# Faded counts of events, then of users' first events with the item.
COUNTS = 2 * len(HALF_LIVES_DAYS)
# A cosine and a sine for each cycle.
RHYTHMS = 2 * len(CYCLES_DAYS)

_RHYTHM_PRIOR = 8.0  # An item's rhythm is shrunk as if it had this many more events, at all hours.


@dataclass(frozen=True)
class Popularity:
    """Each item's decayed event counts, which are 0 without events, and its time-of-day rhythm."""

    columns: Floats  # [catalogue row, COUNTS + RHYTHMS]

    @classmethod
    def of(cls, market: Market, time: int) -> Self:
        """The popularity of the days completed before `time`."""
        return next(cls.over_time(market, [time]))

    @classmethod
    def over_time(cls, market: Market, times: Sequence[int]) -> Iterator[Self]:
        """`of` at each of some ascending times, in one pass over the log.

        Counts fade up to the newest day with events, so a log that has stopped keeps its trends.
        """
        log, size = market.log, len(market.catalogue)
        day, first = log.time // DAY, _first_with_item(log, size)
        half_lives = np.array(HALF_LIVES_DAYS)[:, None]
        counts, rhythms = np.zeros((2, len(half_lives), size)), np.zeros((RHYTHMS, size))
        through, newest = -np.inf, None
        for time in times:
            at = np.flatnonzero((day >= through) & (day < time // DAY) & market.counted)
            through = time // DAY
            if len(at):
                item, weight, latest = log.item[at], log.weight[at], day[at].max()
                counts *= 0.5 ** ((0 if newest is None else latest - newest) / half_lives)
                newest = latest
                for scale, half_life in enumerate(HALF_LIVES_DAYS):
                    faded = weight * 0.5 ** ((newest - day[at]) / half_life)
                    counts[0, scale] += np.bincount(item, faded, size)
                    counts[1, scale] += np.bincount(item, faded * first[at], size)
                for total, wave in zip(rhythms, waves(log.time[at]).T, strict=True):
                    total += np.bincount(item, weight * wave, size)
            columns = [*np.log1p(counts), rhythms / (counts[0, -1] + _RHYTHM_PRIOR)]
            yield cls(np.ascontiguousarray(np.concatenate(columns).T, np.float32))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "popularity.npy", self.columns)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(np.asarray(np.load(folder / "popularity.npy", mmap_mode="r")))


def event_counts(market: Market, time: int, days: int | None = None) -> Floats:
    """Each catalogue row's events in the last `days` days completed before `time`, or in all."""
    log, end = market.log, time // DAY * DAY
    counted = log.time < end
    if days is not None:
        counted &= log.time >= end - days * DAY
    return np.bincount(log.item[counted], minlength=len(market.catalogue)).astype(np.float32)


def waves(time: Ints) -> Floats:
    """`[times, RHYTHMS]`: where some times lie in the day and in the week."""
    days = (time % (7 * DAY) / DAY).astype(np.float32)
    angles: Floats = days[:, None] * _RADIANS_A_DAY - _PHASES
    return np.cos(angles)


def _first_with_item(log: EventLog, items: int) -> Bools:
    first = np.zeros(len(log.item), bool)
    first[np.unique(owners_of(log.offsets) * items + log.item, return_index=True)[1]] = True
    return first


_RADIANS_A_DAY = np.repeat(2 * np.pi / np.array(CYCLES_DAYS, np.float32), 2)
_PHASES = np.tile(np.array([0, np.pi / 2], np.float32), len(CYCLES_DAYS))
