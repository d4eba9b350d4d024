"""The rules that a model has to beat. They count events before the split, as the model did."""

from dataclasses import dataclass
from functools import cached_property, partial, reduce
from operator import add

import numpy as np
from scipy.sparse import csr_array

from twotower_core.arrays import Floats, Ints
from twotower_core.data.clock import DAY
from twotower_core.data.market import Market
from twotower_core.data.sessions import Sessions
from twotower_core.data.shelves import NO_GROUP
from twotower_core.model.score import locate
from twotower_core.ragged import owners_of, take_rows
from twotower_core.ranking import Feeds, Scorer, rank_by
from twotower_training.evaluation.baselines import item_knn
from twotower_training.evaluation.metrics import DEPTH
from twotower_training.evaluation.results import ITEM_KNN, PER_SHELF, POPULAR, REORDER

_DISTANCE_WEIGHT = 1.5
_NEAREST_KM = 0.2
_HISTORY = 2000
_HALF_LIFE = 60 * DAY
_ABOVE_POPULARITY = 100  # No popular-nearby score comes near it.


@dataclass(frozen=True)
class Rules:
    market: Market  # The users to recommend to. The counts are those of the whole market.
    split: int

    def __call__(self, sessions: Sessions) -> dict[str, Feeds]:
        scorers = {
            POPULAR: self._popular_nearby,
            REORDER: self._reorder(sessions),
            ITEM_KNN: self._item_knn(sessions),
        }
        if self.market.spec.events.group and self.market.catalogue.shelves.code_of:
            scorers[PER_SHELF] = self._per_shelf(sessions)
        return {
            name: rank_by(scorer, self.market.catalogue, sessions.requests, DEPTH)
            for name, scorer in scorers.items()
        }

    def _popular_nearby(self, at: Ints, rows: Ints, km: Floats | None) -> Floats:
        popularity = self._log_counts[rows]
        if km is None:
            return np.tile(popularity, (len(at), 1))
        return popularity - _distance_penalty(km)

    def _reorder(self, sessions: Sessions) -> Scorer:
        """The user's own items by their decayed count, then popular nearby."""
        history = sessions.history(self.market.log, _HISTORY)
        session = owners_of(history.offsets)
        # Ages count from the newest event, which orders alike and cannot underflow as a whole.
        age = history.time[history.offsets[session]] - history.time
        own = csr_array(
            (history.weight * np.exp2(-age / _HALF_LIFE), (session, history.item)),
            shape=(len(sessions), len(self.market.catalogue)),
        )
        return self._ahead_of_popular(own, by_distance=False)

    def _item_knn(self, sessions: Sessions) -> Scorer:
        """The items most like the user's newest, less their distance, then popular nearby."""
        history = sessions.history(self.market.log, item_knn.HISTORY)
        alike = item_knn.neighbour_scores(self._neighbours, history)
        return self._ahead_of_popular(alike, by_distance=True)

    def _ahead_of_popular(self, own: csr_array, *, by_distance: bool) -> Scorer:
        """Each session's own items by their positive scores, and then popular nearby."""
        own.eliminate_zeros()
        own_score = _ABOVE_POPULARITY + np.log(own.data / own.data.min(initial=1))

        def scorer(at: Ints, rows: Ints, km: Floats | None) -> Floats:
            scores = self._popular_nearby(at, rows, km)
            offsets, entries = take_rows(own.indptr, at)
            request, column, found = locate(offsets, own.indices[entries], rows)
            scores[request, column] = own_score[entries[found]]
            if by_distance and km is not None:
                scores[request, column] -= _distance_penalty(km[request, column])
            return scores

        return scorer

    def _per_shelf(self, sessions: Sessions) -> Scorer:
        """The same order for everyone: what sold most on the shelf, then what sold most at all."""
        overall = self._log_counts / (1 + self._log_counts.max())

        def scorer(at: Ints, rows: Ints, km: Floats | None) -> Floats:
            groups, group = np.unique(sessions.requests.group[at], return_inverse=True)
            sold = self._shelf_counts[groups - NO_GROUP].toarray()[:, rows]
            scores: Floats = (sold + overall[rows]).astype(np.float32)[group]
            return scores

        return scorer

    @cached_property
    def _neighbours(self) -> csr_array:
        sample = self.market.whole.sample
        return item_knn.item_neighbours(
            sample.log, _past(sample, self.split), len(sample.catalogue)
        )

    @cached_property
    def _log_counts(self) -> Floats:
        counts: Floats = np.log1p(self._shelf_counts.sum(axis=0), dtype=np.float32)
        return counts

    @cached_property
    def _shelf_counts(self) -> csr_array:
        return reduce(add, self.market.whole.map(partial(_counts_by_shelf, self.split)))


def _past(market: Market, split: int) -> Ints:
    return np.flatnonzero((market.log.time < split) & (market.log.weight > 0) & market.counted)


def _counts_by_shelf(split: int, shard: Market) -> csr_array:
    """`[groups, items]`, after a first row for events that name no group."""
    log, catalogue, past = shard.log, shard.catalogue, _past(shard, split)
    group = catalogue.shelves.codes(shard.dataset.events["group"])[past]
    return csr_array(
        (log.weight[past].astype(np.float64), (group - NO_GROUP, log.item[past])),
        shape=(len(catalogue.shelves.code_of) + 1, len(catalogue)),
    )


def _distance_penalty(km: Floats) -> Floats:
    penalty: Floats = _DISTANCE_WEIGHT * np.log(np.fmax(km, 0) + _NEAREST_KM)
    return penalty
