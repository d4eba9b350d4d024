"""One request's feed, found through Milvus or in memory. The two give the same items."""

import logging
import threading
from contextlib import ExitStack
from typing import TYPE_CHECKING

import numpy as np

from twotower_core.arrays import Bools, Ints
from twotower_core.data.request_batch import Requests
from twotower_core.errors import TwotowerError
from twotower_core.model.score import Queries, score
from twotower_core.ragged import offsets_of
from twotower_core.ranking import Feeds, rank
from twotower_core.reach import candidates, reach
from twotower_serving.index.index import Index
from twotower_serving.index.milvus.partitions import Partitions

if TYPE_CHECKING:
    from twotower_serving.index.milvus.client import Milvus

_MOST_HITS = 50  # More would tighten the bound, and cost more in Milvus than they saved here.
_ROUNDING = 1e-4  # Milvus adds up an inner product in another order than we do.
_SEARCH_SECONDS, _SECONDS_A_ROW = 2, 1e-5  # Milvus Lite visits each row in Python.
_RETRY_SECONDS = 2

_log = logging.getLogger(__name__)


class MemorySearch:
    """Scores everything in reach."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def find(
        self, request: Requests, query: Queries, k: int, available: Bools, excluded: Ints
    ) -> tuple[Feeds, bool]:
        """The feed, and whether it was found the way this search is meant to find it."""
        bars = (offsets_of(np.array([len(excluded)])), excluded) if len(excluded) else None
        catalogue, items = self.index.catalogue, self.index.items
        return rank(catalogue, items, request, query, k, available=available, excluded=bars), True

    @property
    def working(self) -> bool:
        return True

    def close(self) -> None:
        """There is nothing to let go of."""


class MilvusSearch(MemorySearch):
    """Searches through Milvus. While that is down it uses memory, and keeps reconnecting."""

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._partitions = Partitions.of(index.catalogue.cells)
        self._milvus: Milvus | None = None
        self._closed = False
        self._tried, self._interrupted = threading.Event(), threading.Event()
        self._keeper = threading.Thread(target=self._stay_connected, daemon=True)
        self._keeper.start()
        self._tried.wait()

    def find(
        self, request: Requests, query: Queries, k: int, available: Bools, excluded: Ints
    ) -> tuple[Feeds, bool]:
        if milvus := self._milvus:
            try:
                return self._through(milvus, request, query, k, available, excluded), True
            except TwotowerError as error:
                if self._milvus is milvus:
                    _log.warning("Searching in memory. %s", error)
                    self._milvus = None
                    self._interrupted.set()
        return super().find(request, query, k, available, excluded)[0], False

    @property
    def working(self) -> bool:
        return self._milvus is not None

    def close(self) -> None:
        self._closed = True
        self._interrupted.set()
        self._keeper.join(15)

    def _through(
        self,
        milvus: "Milvus",
        request: Requests,
        query: Queries,
        k: int,
        available: Bools,
        excluded: Ints,
    ) -> Feeds:
        """Milvus's best by inner product, and every other item that could still beat them.

        Distance and repeat are not inner products, so re-ranking the hits alone would miss nearby
        items and reorders. But no other item's inner product exceeds the last hit's, which puts a
        ceiling on its score. Only items whose ceiling reaches the feed's floor are scored.
        """
        catalogue, items = self.index.catalogue, self.index.items
        rows = candidates(catalogue, request)
        near = reach(catalogue, request, rows, available)
        allowed = near.mask[0] & ~np.isin(rows, excluded) if len(excluded) else near.mask[0]
        rows, km = rows[allowed], None if near.km is None else near.km[:, allowed]
        if not len(rows):
            return rank(catalogue, items, request, query, k, rows=rows)

        partitions, size = self._partitions.holding(rows)
        limit = min(k, _MOST_HITS, size)
        patience = _SEARCH_SECONDS + size * _SECONDS_A_ROW
        hits, products = milvus.search(
            self.index.name, query.vectors[0], partitions, limit, patience
        )
        if len(hits) < limit:
            raise TwotowerError(f"Milvus found {len(hits)} of {limit} items in {self.index.name}.")

        inner = np.full((1, len(rows)), products.min())
        _, among_rows, among_hits = np.intersect1d(rows, hits, True, return_indices=True)
        inner[0, among_rows] = products[among_hits]
        ceiling = score(query, inner + _ROUNDING * (1 + np.abs(inner)), km, rows)[0]

        if len(rows) > 2 * k:
            likely = np.sort(rows[np.argpartition(ceiling, -2 * k)[-2 * k :]])
            floor = rank(catalogue, items, request, query, k, rows=likely).score[-1]
            rows = rows[ceiling >= floor - _ROUNDING * abs(floor)]
        return rank(catalogue, items, request, query, k, rows=rows)

    def _stay_connected(self) -> None:
        complaint = None
        while not self._closed:
            with ExitStack() as connection:
                try:
                    self._milvus = self._connect(connection)
                    if self._tried.is_set():
                        _log.info("Searching through Milvus again.")
                    complaint = None
                except Exception as error:  # Whatever it is, memory can answer meanwhile.
                    if str(error) != complaint:
                        _log.warning("Searching in memory. %s", complaint := str(error))
                self._tried.set()
                self._interrupted.wait(None if complaint is None else _RETRY_SECONDS)
                self._interrupted.clear()
                self._milvus = None

    def _connect(self, connection: ExitStack) -> "Milvus":
        from twotower_serving.index.milvus.client import Milvus

        milvus = connection.enter_context(Milvus.connect(self.index.settings))
        self.index.load_into(milvus)
        return milvus
