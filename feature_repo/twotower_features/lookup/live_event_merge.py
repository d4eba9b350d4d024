"""One history from a user's materialized events and their journal."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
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

    def take(self, rows: Ints | Bools | slice) -> Self:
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

    def of_request(self, request: int) -> Self:
        """The same events, all as those of one request."""
        return replace(self, request=np.full(len(self), request))

    def distinct(self) -> Self:
        """Events in any order, sorted and with the first of each key."""
        keys = np.array([self.kind, self.item, -self.time, self.request])
        order = np.lexsort(keys)
        first = np.ones(len(self), bool)
        first[1:] = (keys[:, order[1:]] != keys[:, order[:-1]]).any(axis=0)
        return self.take(order[first])


_NO_INTS, _NO_FLOATS = np.zeros(0, np.int64), np.zeros(0)
NO_EVENTS = EventArrays(_NO_INTS, _NO_INTS, _NO_INTS, _NO_INTS, _NO_FLOATS, _NO_FLOATS)


def concatenate(*parts: EventArrays) -> EventArrays:
    """The events of all parts, in no order."""
    columns: Iterable[tuple[Any, ...]] = zip(*(part.columns() for part in parts), strict=True)
    return EventArrays(*map(np.concatenate, columns))


def without_retracted(
    stored: EventArrays, live: EventArrays, retractions: EventArrays, precision: Precision
) -> tuple[EventArrays, EventArrays]:
    if not len(retractions):
        return stored, live
    return (
        stored.where(~matches(retractions, stored, precision)[1]),
        live.where(~matches(retractions, live, Precision())[1]),
    )


def merge(
    stored: EventArrays, live: EventArrays, precision: Precision, id_rank: Ints
) -> EventArrays:
    """Every event once, in the order of a `History`. The tables' version of an event wins."""
    both = concatenate(stored, live.where(~matches(live, stored, precision)[0]))
    return both.take(np.lexsort((-both.kind, -id_rank[both.item], -both.time, both.request)))


def seen_items(
    listed: tuple[Ints, Ints],
    stored: EventArrays,
    standing: EventArrays,
    live: Iterable[tuple[Ints, Ints]],
    requests: int,
) -> tuple[Ints, Ints]:
    """Ragged: the listed (request, item) pairs and the live ones, less items wholly retracted."""
    pairs = _pairs(*listed)
    if len(standing) < len(stored):
        before, after = (_pairs(each.request, each.item) for each in (stored, standing))
        pairs = np.setdiff1d(pairs, np.setdiff1d(before, after))
    pairs = np.sort(np.concatenate([pairs, *(_pairs(*each) for each in live)]))
    pairs = pairs[np.diff(pairs, prepend=-1) != 0]
    return (pairs >> 32).searchsorted(np.arange(requests + 1)), pairs & 0xFFFFFFFF


def _pairs(request: Ints, item: Ints) -> Ints:
    return request << 32 | item


def matches(live: EventArrays, held: EventArrays, precision: Precision) -> tuple[Bools, Bools]:
    """Which live events are among the held ones, and which held ones among the live."""
    items = int(max(live.item.max(initial=0), held.item.max(initial=0))) + 1
    kinds = int(max(live.kind.max(initial=0), held.kind.max(initial=0))) + 1
    ours, theirs = ((each.request * items + each.item) * kinds + each.kind for each in (live, held))
    return precision.matches(ours, live.time, theirs, held.time)
