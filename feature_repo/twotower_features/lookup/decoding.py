"""Stored values and journal entries as arrays, in the terms of one release and one catalogue."""

from collections.abc import Mapping, Sequence
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.catalogue import NOT_LISTED, Catalogue
from twotower_core.data.history import History
from twotower_core.ragged import offsets_of, ranges
from twotower_core.spec.signature import Signature
from twotower_features.journal.entries import Entry
from twotower_features.lookup.live_event_merge import NO_EVENTS, EventArrays
from twotower_features.online.feast_encoding import decode_lists

Values = Sequence[bytes | None]  # One stored feature, for each request.

_TEXTS, _INTEGERS, _NUMBERS = pl.List(pl.String), pl.List(pl.Int64), pl.List(pl.Float64)
_EVENT_FIELDS = attrgetter("time", "item", "kind", "lat", "lon")


class Decoder:
    """Turns stored events into arrays, less the items and kinds that the release cannot place."""

    def __init__(self, catalogue: Catalogue, signature: Signature) -> None:
        self._rows = catalogue.row_of
        self._signature = signature
        self._weights = dict(sorted(signature.events.weights.items()))

    def stored(
        self, times: Values, items: Values, kinds: Values, lats: Values, lons: Values
    ) -> EventArrays:
        lengths, time = decode_lists(times, _INTEGERS)
        return self.events(
            lengths,
            time,
            decode_lists(items, _TEXTS)[1],
            decode_lists(kinds, _TEXTS)[1] if self._signature.events.kind else (),
            decode_lists(lats, _NUMBERS)[1],
            decode_lists(lons, _NUMBERS)[1],
        )

    def entries(self, journals: Sequence[list[Entry]], *, retracted: bool) -> EventArrays:
        """Each request's live events, or its retractions."""
        chosen = [[entry for entry in own if entry.retracted == retracted] for own in journals]
        if not any(chosen):
            return NO_EVENTS
        columns = zip(*map(_EVENT_FIELDS, chain(*chosen)), strict=True)
        return self.events([len(own) for own in chosen], *columns).distinct()

    def items(self, lists: Values) -> tuple[Ints, Ints]:
        """The request and the catalogue row of each element of some lists of item ids."""
        lengths, ids = decode_lists(lists, _TEXTS)
        request, row = np.arange(len(lengths)).repeat(lengths), _codes(ids, self._rows)
        return request[row != NOT_LISTED], row[row != NOT_LISTED]

    def history(self, events: EventArrays, requests: int) -> History:
        offsets: Ints = events.request.searchsorted(np.arange(requests + 1))
        if len(events) > (limit := self._signature.model.history):
            lengths = np.minimum(offsets[1:] - offsets[:-1], limit)
            events, offsets = events.take(ranges(offsets[:-1], lengths)), offsets_of(lengths)
        weight = np.array(list(self._weights.values()), np.float32)[events.kind]
        return History(offsets, events.item, events.time, weight, events.lat, events.lon)

    def events(self, lengths: list[int], *columns: Sequence[Any]) -> EventArrays:
        """From each request's number of events, and flat times, item ids, kinds and places."""
        time, item, kind, lat, lon = columns
        kinds = {name: code for code, name in enumerate(self._weights)}
        events = EventArrays(
            np.arange(len(lengths)).repeat(lengths),
            np.asarray(time, np.int64),
            _codes(item, self._rows),
            _codes(kind, kinds) if self._signature.events.kind else np.zeros(len(time), np.int32),
            np.asarray(lat, np.float64),
            np.asarray(lon, np.float64),
        )
        if np.minimum(events.item, events.kind).min(initial=0) != NOT_LISTED:
            return events
        if self._signature.events.kind:  # Some may only be spelled in another case.
            named = self._signature.events.kind_named
            spelled = {name: kinds[meant] for name in set(kind) if name and (meant := named(name))}
            events.kind = _codes(kind, spelled)
        return events.where(np.minimum(events.item, events.kind) != NOT_LISTED)


def _codes(names: Sequence[str], codes: Mapping[str, int]) -> Ints:
    # Slicing a protobuf field is quicker than iterating over it.
    return np.fromiter(map(codes.get, names[:], repeat(NOT_LISTED)), np.int32, len(names))
