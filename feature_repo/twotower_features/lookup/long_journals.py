"""Journals that are longer than the page of newest entries that a request reads.

The page nearly always holds the whole history. For the other requests (`only_new`, a past time,
a page full of retractions) the journal is decoded once, and used again while it only grows at its
newest end.
"""

import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np

from twotower_core.arrays import Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import DAY, SECOND
from twotower_core.data.history import History
from twotower_core.ragged import ranges
from twotower_core.spec.signature import Signature
from twotower_features.journal.entries import Entry, parse_entries
from twotower_features.lookup.decoding import Decoder
from twotower_features.lookup.live_event_merge import (
    NO_EVENTS,
    EventArrays,
    matches,
    without_retracted,
)
from twotower_features.online.database import LIVE_EVENTS, SETTLED, Database, user_prefix
from twotower_features.online.patience import require_blocking
from twotower_features.time_precision import Precision

_MOST_KEPT = 1_000_000  # Entries. That is about 50 MB.
_FIRST_FULL_TIME = 10**15  # Entries sort as text, so by time only since this one, in 2001.


def page_size(signature: Signature) -> int:
    """How many entries a request reads: a history, and room for some that do not count."""
    return signature.model.history * 5 // 4 + 16


def covers(page: list[Entry], history: History, request: int, signature: Signature) -> bool:
    """Whether a request's history, made from a page, is one that no older entry can change."""
    oldest, (start, stop) = page[0].time, history.offsets[request : request + 2]
    is_full = stop - start == signature.model.history
    return bool(is_full and _FIRST_FULL_TIME <= oldest <= history.time[stop - 1] - SECOND)


@dataclass(frozen=True)
class DecodedJournal:
    """One user's journal, as of request 0, in the terms of one catalogue and signature."""

    live: EventArrays  # Less those that are retracted.
    retractions: EventArrays
    items: Ints  # Those of `live`, each once.

    def newest(
        self, time: int, limit: int, stored: EventArrays, precision: Precision
    ) -> EventArrays:
        """Enough live events up to a time to fill a history, not counting those in `stored`."""
        times, count = self.live.time, limit
        start = int(_later_than(times, time))
        while start + count < len(times):
            last = times[start + count - 1]  # Ids order the events of one time, so take them all.
            found = self.live.take(slice(start, int(_later_than(times, last - 1))))
            if len(found) - matches(found, stored, precision)[0].sum() >= limit:
                return found
            count *= 2
        return self.live.take(slice(start, None))

    def retractions_near(self, times: Ints, precision: Precision) -> EventArrays:
        """The retractions that may stand for events at these times."""
        times, own = np.sort(times)[::-1], self.retractions.time
        reach = 2 * DAY if precision.unit == DAY else precision.unit  # A day may have 25 hours.
        stop = _later_than(own, times - SECOND)
        start = np.maximum(_later_than(own, times + reach), np.append(0, stop)[:-1])
        return self.retractions.take(ranges(start, stop - start))


@dataclass(frozen=True)
class _Kept:
    journal: DecodedJournal
    catalogue: weakref.ref[Catalogue]
    signature: Signature
    settled: str | None
    size: int
    newest: frozenset[Entry]


class LongJournals:
    """The decoded journals of the users who last needed one. For any thread."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._kept: OrderedDict[str, _Kept] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, page: list[Entry], catalogue: Catalogue, signature: Signature) -> DecodedJournal:
        """The journal of which `page` is the end. It may lack live events that the page has."""
        user, settled = page[0].user, self._database.note(SETTLED)
        kept = self._kept.get(user)
        if not (
            kept
            and kept.catalogue() is catalogue
            and kept.signature is signature
            and kept.settled == settled
            and self._still_holds(kept, page)
        ):
            require_blocking()
            entries = parse_entries(
                ",".join(self._database.members(LIVE_EVENTS, user_prefix(user)))
            )
            journal = _decode(entries, Decoder(catalogue, signature))
            newest = frozenset(entries[-len(page) :])
            kept = _Kept(journal, weakref.ref(catalogue), signature, settled, len(entries), newest)
        self._keep(user, kept)
        return kept.journal

    def _still_holds(self, kept: _Kept, page: list[Entry]) -> bool:
        """Whether all that is new is live events in the page. Only settling removes entries."""
        oldest, prefix = page[0].time, user_prefix(page[0].user)
        later = {entry for entry in page if entry.time != oldest}
        new = later - kept.newest
        if any(entry.retracted for entry in new):
            return False
        earlier = self._database.count(LIVE_EVENTS, prefix, f"{prefix}{oldest},")
        return earlier + len(later) - len(new) == kept.size

    def _keep(self, user: str, kept: _Kept) -> None:
        with self._lock:
            is_new = self._kept.pop(user, None) is not kept
            self._kept[user] = kept
            while is_new and len(self._kept) > 1 and self._weight() > _MOST_KEPT:
                self._kept.popitem(last=False)

    def _weight(self) -> int:
        """An entry that is kept as an object takes the memory of ten in arrays."""
        return sum(kept.size + 10 * len(kept.newest) for kept in self._kept.values())


def _decode(entries: list[Entry], decoder: Decoder) -> DecodedJournal:
    live, retractions = (decoder.entries([entries], retracted=r) for r in (False, True))
    _, live = without_retracted(NO_EVENTS, live, retractions, Precision())
    return DecodedJournal(live, retractions, np.unique(live.item))


def _later_than(times: Ints, time: int | Ints) -> Ints:
    """How many of some times, newest first, are after each given one."""
    return np.asarray(len(times) - times[::-1].searchsorted(time, side="right"))
