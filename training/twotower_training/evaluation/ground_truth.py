"""The relevant items of each session: those that it chose among the items in its reach."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.market import Market
from twotower_core.data.request_batch import Requests
from twotower_core.data.sessions import Sessions
from twotower_core.ragged import offsets_of, owners_of, take_rows
from twotower_core.reach import reach

_REQUESTS_AT_ONCE = 64


@dataclass(frozen=True)
class GroundTruth:
    """Each distinct pair of a session and an item, sorted. Kinds of weight 0 are not choices."""

    session: Ints
    item: Ints
    value: Floats  # Summed over the pair's events; 0 where unknown.

    @classmethod
    def of(cls, market: Market, sessions: Sessions) -> Self:
        log, events = market.log, sessions.events
        chosen = pl.DataFrame(
            {
                "session": owners_of(sessions.offsets),
                "item": log.item[events].astype(np.int64),
                "value": market.dataset.events["value"].gather(events).fill_nan(None).clip(0),
            }
        ).filter(log.weight[events] > 0)
        chosen = chosen.group_by("session", "item").sum().sort("session", "item")
        session, item, value = (column.to_numpy() for column in chosen)
        offsets = offsets_of(np.bincount(session, minlength=len(sessions)))
        near, _ = reach_of_lists(market.catalogue, sessions.requests, offsets, item)
        return cls(session[near], item[near], value[near])

    def repeats(self, market: Market, sessions: Sessions) -> Bools:
        """Whether the user had the item at any time before the session."""
        log, items = market.log, len(market.catalogue)
        users = np.unique(sessions.user)
        offsets, events = take_rows(log.offsets, users)
        pairs, first = np.unique(
            users[owners_of(offsets)] * items + log.item[events], return_index=True
        )
        pair = pairs.searchsorted(sessions.user[self.session] * items + self.item)
        return events[first[pair]] < sessions.history_end[self.session]


def reach_of_lists(
    catalogue: Catalogue, requests: Requests, offsets: Ints, rows: Ints
) -> tuple[Bools, Floats]:
    """`reach` for a ragged list of rows for each request: whether each is in it, and how far."""
    near, km = np.zeros(len(rows), bool), np.full(len(rows), np.nan, np.float32)
    owner = owners_of(offsets)
    for start in range(0, len(requests), _REQUESTS_AT_ONCE):
        stop = min(start + _REQUESTS_AT_ONCE, len(requests))
        span = slice(offsets[start], offsets[stop])
        distinct, column = np.unique(rows[span], return_inverse=True)
        if len(distinct):
            block = reach(catalogue, requests.take(np.arange(start, stop)), distinct)
            near[span] = block.mask[owner[span] - start, column]
            if block.km is not None:
                km[span] = block.km[owner[span] - start, column]
    return near, km
