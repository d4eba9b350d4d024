"""One request's best items, found exactly in memory or through an index's lists and Milvus."""

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.errors import TwotowerError
from twotower_core.model.score import Queries, locate, score
from twotower_core.ranking import Feeds, inner_products, rank, rank_by
from twotower_core.reach import candidates, count_candidates
from twotower_core.spec.operations import SearchMode
from twotower_serving.index.index import Index
from twotower_serving.index.lists import MANY_ITEMS, Eligible, Shortlist
from twotower_serving.retrieval.milvus_link import Collection, MilvusLink

_SPARE_HITS = 1.1  # For those that turn out to be closed or excluded.
_BOUNDING_HITS = 20  # Where hits cannot settle a feed, more cost Milvus more than they save here.
_MOST_WASTE = 4  # Past this many visits for each useful row, it is less work not to ask Milvus.
_FEW_LISTS = 40  # So many are searched whatever the waste.
_ROUNDING = 1e-4  # Milvus adds up an inner product in another order than we do.


class MemorySearch:
    """Scores everything in reach."""

    def __init__(self, index: Index) -> None:
        self.index = index

    def find(self, eligible: Eligible, query: Queries, k: int) -> tuple[Feeds, bool]:
        """The feed, and whether it was found without a fault."""
        return self._best(eligible, query, k), True

    def similar(self, eligible: Eligible, row: int, k: int) -> Feeds:
        """The items most like one item."""
        cosine = self.index.cosine
        query = cosine.queries(np.array([row]))
        return rank_by(
            lambda _, rows, __: cosine.between(query.vectors, rows),
            eligible.catalogue,
            eligible.request,
            k,
            available=eligible.available,
            excluded=eligible.ragged_exclusions,
            rows=self._neighbourhood(eligible, query, k),
        )

    @property
    def mode(self) -> SearchMode:
        """The search that is meant to be used just now."""
        return "memory"

    @property
    def working(self) -> bool:
        return True

    def close(self) -> None:
        """There is nothing to let go of."""

    def _neighbourhood(self, eligible: Eligible, query: Queries, k: int) -> Ints | None:
        """The rows among which to look for similar items, or None for all in reach."""
        return None

    def _best(self, eligible: Eligible, query: Queries, k: int, rows: Ints | None = None) -> Feeds:
        return rank(
            eligible.catalogue,
            self.index.items,
            eligible.request,
            query,
            k,
            available=eligible.available,
            excluded=eligible.ragged_exclusions,
            rows=rows,
        )


class MilvusSearch(MemorySearch):
    """Searches through Milvus: exactly among few items, and in the best lists among many.

    While Milvus is down, or the index has no collection yet, it scores everything in memory.
    """

    def __init__(self, index: Index) -> None:
        super().__init__(index)
        self._link = MilvusLink(index)

    def find(self, eligible: Eligible, query: Queries, k: int) -> tuple[Feeds, bool]:
        if collection := self._link.collection:
            try:
                rows = self._contenders(collection, eligible, query, k)
                return self._best(eligible, query, k, rows), True
            except TwotowerError as error:
                self._link.fail(collection, error)
                return self._best(eligible, query, k), False
        working = self.working
        return self._best(eligible, query, k), working

    @property
    def mode(self) -> SearchMode:
        return "memory" if self._link.is_awaited else "milvus"

    @property
    def working(self) -> bool:
        return self._link.is_awaited or self._link.collection is not None

    def close(self) -> None:
        self._link.close()

    def _neighbourhood(self, eligible: Eligible, query: Queries, k: int) -> Ints | None:
        lists = self._link.neighbours
        if lists and lists.effort and _has_many_candidates(eligible):
            return lists.shortlist(eligible, query, k).rows
        return None

    def _contenders(
        self, collection: Collection, eligible: Eligible, query: Queries, k: int
    ) -> Ints | None:
        """Ascending rows that include the feed, or None if it takes all that are in reach."""
        lists = collection.lists
        if not _has_many_candidates(eligible):
            rows, km = eligible.among(candidates(eligible.catalogue, eligible.request))
            shortlist = Shortlist(rows, km, lists.holding(rows))
        elif lists.effort:
            shortlist = lists.shortlist(eligible, query, k)
        else:
            return None
        rows = shortlist.rows
        # A small group is spread over all the lists, and a very long feed needs a great many.
        worthwhile = _MOST_WASTE * min(len(rows), lists.effort or len(rows))
        visits = lists.cells.count(shortlist.lists)
        if not (len(rows) and visits) or (
            visits > worthwhile and len(shortlist.lists) > _FEW_LISTS
        ):
            return rows
        can_settle = shortlist.km is None and len(query.repeat_rows) < k
        limit = int(_SPARE_HITS * k) + 1 if can_settle else min(k, _BOUNDING_HITS)
        hits = collection.search(shortlist.lists, query.vectors[0], limit)
        return self._unbeaten(shortlist, query, k, *hits)

    def _unbeaten(
        self, shortlist: Shortlist, query: Queries, k: int, hits: Ints, products: Floats
    ) -> Ints:
        """Milvus's hits, the user's own items, and every other item that could still beat them.

        Distance and repeat are not inner products, so re-ranking the hits alone would miss nearby
        items and reorders. But no other item's inner product exceeds the last hit's, which puts a
        ceiling on its score. Only items whose ceiling reaches the feed's floor stay.
        """
        rows, km, vectors = shortlist.rows, shortlist.km, self.index.items.vectors
        if len(rows) <= 2 * k:
            return rows
        inner = np.full((1, len(rows)), products.min())
        at, found = _positions(rows, hits)
        inner[0, at] = products[found]
        if len(own := _positions(rows, query.repeat_rows)[0]):  # They may lie in other lists.
            inner[:, own] = inner_products(query.vectors, vectors, rows[own])
        ceiling = score(query, inner + _ROUNDING * (1 + np.abs(inner)), km, rows)[0]

        likely = np.sort(np.argpartition(ceiling, -2 * k)[-2 * k :])
        inner = inner_products(query.vectors, vectors, rows[likely])
        scores = score(query, inner, None if km is None else km[:, likely], rows[likely])[0]
        floor = np.partition(scores, -k)[-k]
        contenders: Ints = rows[ceiling >= floor - _ROUNDING * abs(floor)]
        return contenders


def _has_many_candidates(eligible: Eligible) -> bool:
    return count_candidates(eligible.catalogue, eligible.request) > MANY_ITEMS


def _positions(rows: Ints, wanted: Ints) -> tuple[Ints, Bools]:
    """Where some rows are among ascending ones, and which of them are there at all."""
    return locate(np.array([0, len(wanted)]), wanted, rows)[1:]
