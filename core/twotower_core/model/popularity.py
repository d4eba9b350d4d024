"""How much, how lately and at what hours each item is chosen, counted over completed UTC days."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Self

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import DAY
from twotower_core.data.event_log import EventLog
from twotower_core.data.market import Market, ShardedMarket
from twotower_core.ragged import owners_of

HALF_LIVES_DAYS = (3.0, 14.0, 60.0, np.inf)
CYCLES_DAYS = (1.0, 1 / 2, 1 / 3, 7.0, 7 / 2)

# Faded counts of events, then of users' first events with the item.
COUNTS = 2 * len(HALF_LIVES_DAYS)
# A cosine and a sine for each cycle.
RHYTHMS = 2 * len(CYCLES_DAYS)

_EVER = HALF_LIVES_DAYS.index(np.inf)
_RHYTHM_PRIOR = 8.0  # An item's rhythm is shrunk as if it had this many more events, at all hours.


@dataclass(frozen=True)
class Popularity:
    """Each item's decayed event counts, which are 0 without events, and its time-of-day rhythm."""

    columns: Floats  # [catalogue row, COUNTS + RHYTHMS]

    @classmethod
    def of(cls, market: ShardedMarket, time: int) -> Self:
        """The popularity of the days completed before `time`."""
        return next(cls.over_time(market, [time]))

    @classmethod
    def over_time(cls, market: ShardedMarket, times: Sequence[int]) -> Iterator[Self]:
        """`of` at each of some ascending times, in one pass over the log.

        Counts fade up to the newest day with events, so a log that has stopped keeps its trends.
        """
        size = len(market.catalogue)
        spans = [_Span(None, np.zeros((COUNTS + RHYTHMS, size), np.float32)) for _ in times]
        for found in market.map(partial(_spans, times)):
            for span, (rows, part) in zip(spans, found, strict=True):
                span.add(part, rows)
        total = _Span(None, np.zeros((COUNTS + RHYTHMS, size)))
        for span in spans:
            total.add(span, slice(None))
            counts, rhythms = total.sums[:COUNTS], total.sums[COUNTS:]
            columns = np.log1p(counts), rhythms / (counts[_EVER] + _RHYTHM_PRIOR)
            yield cls(np.ascontiguousarray(np.concatenate(columns).T, np.float32))

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "popularity.npy", self.columns)

    @classmethod
    def load(cls, folder: Path) -> Self:
        return cls(np.asarray(np.load(folder / "popularity.npy", mmap_mode="r")))


@dataclass
class _Span:
    """The sums over some days, with counts faded up to the newest that has events."""

    newest: int | None
    sums: Floats  # [COUNTS + RHYTHMS, items]

    def add(self, other: Self, rows: Ints | slice) -> None:
        """Add a span that is about some rows of this one's items."""
        if other.newest is not None:
            newest = other.newest if self.newest is None else max(self.newest, other.newest)
            self.sums *= self._fading(newest)
            self.sums[:, rows] += other.sums * other._fading(newest)
            self.newest = newest

    def _fading(self, day: int) -> Floats:
        half_lives = np.array([*HALF_LIVES_DAYS, *HALF_LIVES_DAYS, *[np.inf] * RHYTHMS])
        days = 0 if self.newest is None else day - self.newest
        fading: Floats = (0.5 ** (days / half_lives)).astype(self.sums.dtype)[:, None]
        return fading


def _spans(times: Sequence[int], shard: Market) -> list[tuple[Ints, _Span]]:
    """For the days completed between each time and the one before: the items chosen, and sums."""
    log, size = shard.log, len(shard.catalogue)
    day, first = log.time // DAY, _first_with_item(log, size)
    span_of = (np.array(times) // DAY).searchsorted(day, side="right")

    def summed(at: Ints) -> tuple[Ints, _Span]:
        chosen = np.bincount(log.item[at], minlength=size) > 0
        item, weight = (chosen.cumsum() - 1)[log.item[at]], log.weight[at]
        newest = int(day[at].max()) if len(at) else None
        age = ((newest or 0) - day[at]).astype(np.float32)
        faded = [weight * np.exp2(-age / half_life) for half_life in HALF_LIVES_DAYS]
        terms = [*faded, *(each * first[at] for each in faded), *(weight * waves(log.time[at]).T)]
        sums = np.array([np.bincount(item, term) for term in terms], np.float32)
        return np.flatnonzero(chosen), _Span(newest, sums)

    return [summed(np.flatnonzero((span_of == at) & shard.counted)) for at in range(len(times))]


def waves(time: Ints) -> Floats:
    """`[times, RHYTHMS]`: where some times lie in the day and in the week."""
    days = (time % (7 * DAY) / DAY).astype(np.float32)
    angles: Floats = days[:, None] * _RADIANS_A_DAY - _PHASES
    return np.cos(angles)


def _first_with_item(log: EventLog, items: int) -> Bools:
    pairs = owners_of(log.offsets) * items + log.item
    order = pairs.argsort(kind="stable")
    first = np.empty(len(pairs), bool)
    first[order] = np.diff(pairs[order], prepend=-1) > 0
    return first


_RADIANS_A_DAY = np.repeat(2 * np.pi / np.array(CYCLES_DAYS, np.float32), 2)
_PHASES = np.tile(np.array([0, np.pi / 2], np.float32), len(CYCLES_DAYS))
