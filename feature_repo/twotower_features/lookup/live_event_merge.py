"""One history from a user's materialized events and their journal."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.ragged import ranges
from twotower_features.time_precision import Precision


@dataclass(slots=True)
class EventArrays:
    """The events of a batch of requests, sorted by request and then newest first."""

    request: Ints
    time: Ints
    item: Ints  # Catalogue rows.
    kind: Ints  # Positions among the sorted kinds.
    lat: Floats
    lon: Floats

    def __len__(self) -> int:
        return len(self.time)

    def columns(self) -> tuple[Ints, Ints, Ints, Ints, Floats, Floats]:
        return self.request, self.time, self.item, self.kind, self.lat, self.lon

    def take(self, rows: Ints | Bools) -> Self:
        return type(self)(
            self.request[rows],
            self.time[rows],
            self.item[rows],
            self.kind[rows],
            self.lat[rows],
            self.lon[rows],
        )

    def where(self, kept: Bools) -> Self:
        return self if kept.all() else self.take(kept)

    def distinct(self) -> Self:
        """Events in any order, sorted and with the first of each key."""
        keys = np.array([self.kind, self.item, -self.time, self.request])
        order = np.lexsort(keys)
        first = np.ones(len(self), bool)
        first[1:] = (keys[:, order[1:]] != keys[:, order[:-1]]).any(axis=0)
        return self.take(order[first])


_NO_INTS, _NO_FLOATS = np.zeros(0, np.int64), np.zeros(0)
NO_EVENTS = EventArrays(_NO_INTS, _NO_INTS, _NO_INTS, _NO_INTS, _NO_FLOATS, _NO_FLOATS)


def without_retracted(
    stored: EventArrays, live: EventArrays, retractions: EventArrays, precision: Precision
) -> tuple[EventArrays, EventArrays]:
    if not len(retractions):
        return stored, live
    return (
        stored.where(_unmarked(len(stored), _matches(retractions, stored, precision)[1])),
        live.where(_unmarked(len(live), _matches(retractions, live, Precision())[1])),
    )


def merge(
    stored: EventArrays, live: EventArrays, precision: Precision, id_rank: Ints
) -> EventArrays:
    """Every event once, in the order of a `History`. The tables' version of an event wins."""
    live = live.where(_unmarked(len(live), _matches(live, stored, precision)[0]))
    pairs: Iterable[tuple[Any, Any]] = zip(stored.columns(), live.columns(), strict=True)
    both = EventArrays(*map(np.concatenate, pairs))
    return both.take(np.lexsort((-both.kind, -id_rank[both.item], -both.time, both.request)))


def seen_items(
    listed: tuple[Ints, Ints],
    stored: EventArrays,
    standing: EventArrays,
    live: EventArrays,
    requests: int,
) -> tuple[Ints, Ints]:
    """Ragged: the listed (request, item) pairs and the live ones, less items wholly retracted."""
    pairs = _pairs(*listed)
    if len(standing) < len(stored):
        before, after = (_pairs(each.request, each.item) for each in (stored, standing))
        pairs = np.setdiff1d(pairs, np.setdiff1d(before, after))
    pairs = np.sort(np.append(pairs, _pairs(live.request, live.item)))
    pairs = pairs[np.diff(pairs, prepend=-1) != 0] if live else pairs
    return (pairs >> 32).searchsorted(np.arange(requests + 1)), pairs & 0xFFFFFFFF


def _pairs(request: Ints, item: Ints) -> Ints:
    return request << 32 | item


def _matches(live: EventArrays, held: EventArrays, precision: Precision) -> tuple[Ints, Ints]:
    """The pairs of positions, in each, that are the same event."""
    after, before = precision.window(live.time)
    order = _sort_key(held.request, held.time)
    first = order.searchsorted(_sort_key(live.request, before), side="right")
    count = order.searchsorted(_sort_key(live.request, after), side="left") - first
    ours, theirs = np.arange(len(live)).repeat(count), ranges(first, count)
    same = (live.item[ours] == held.item[theirs]) & (live.kind[ours] == held.kind[theirs])
    return ours[same], theirs[same]


def _sort_key(request: Ints, time: Ints) -> np.ndarray:
    """Complex numbers order by their real part and then by their imaginary part."""
    return request - 1j * time


def _unmarked(count: int, marked: Ints) -> Bools:
    kept = np.ones(count, bool)
    kept[marked] = False
    return kept
