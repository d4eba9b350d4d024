"""Dividing the items into lists: by place, and where many share a place, by k-means.

Stock vector indexes fail here, because queries do not look like items: they lean on a few columns,
such as popularity. So items count as near when real queries give them like scores.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.geo.cells import Cells
from twotower_core.geo.distance import EARTH_RADIUS_KM
from twotower_core.ragged import offsets_of, owners_of
from twotower_serving.index.lists import MANY_ITEMS, Lists

_USUAL_ROWS, _MOST_LISTS = 256, 999  # Milvus Lite has a partition for each list.
_ROWS_AT_ONCE, _FITTED_FOR_EACH_LIST, _ROUNDS = 65_536, 64, 10


@dataclass(frozen=True)
class Metric:
    """A distance between items: the root mean square of their scores' difference over queries."""

    vectors: Callable[[Ints], Floats]  # Of some catalogue rows.
    queries: Floats
    per_km: float = 0  # What a kilometre between two items adds.

    @cached_property
    def root(self) -> Floats:
        """The square root of the queries' second moment."""
        values, axes = np.linalg.eigh(self.queries.T @ self.queries / len(self.queries))
        root: Floats = (axes * np.sqrt(values.clip(0))).astype(np.float32)
        return root

    def coordinates(self, catalogue: Catalogue, rows: Ints) -> Floats:
        """Points whose Euclidean distances are these. Items with no place lie far from the rest."""
        scores: Floats = self.vectors(rows) @ self.root
        if not self.per_km:
            return scores
        places = np.nan_to_num(catalogue.points[rows]) * EARTH_RADIUS_KM * self.per_km
        return np.hstack([scores, places], dtype=np.float64)


def by_place(catalogue: Catalogue, metric: Metric) -> Lists:
    """Lists that are runs of neighbouring cells. Indexes of version 0.1 have these, unstored."""
    return _lists(catalogue, metric, owners_of(_runs(catalogue.cells)))


def by_place_and_score(catalogue: Catalogue, metric: Metric) -> Lists:
    """`by_place`, but with the runs that have many items in reach of them clustered instead."""
    runs = _runs(catalogue.cells)
    numbers = owners_of(runs)
    crowded = np.flatnonzero(_is_crowded(catalogue, runs)[numbers])
    if len(crowded):
        numbers[crowded] = len(runs) + _clusters(catalogue, metric, crowded)
    return _lists(catalogue, metric, numbers)


def by_score(catalogue: Catalogue, metric: Metric) -> Lists:
    """Lists that are clusters of all the items."""
    return _lists(catalogue, metric, _clusters(catalogue, metric, np.arange(len(catalogue))))


def _rows_in_a_list(items: int) -> int:
    return max(_USUAL_ROWS, -(-items // _MOST_LISTS))


def _runs(cells: Cells) -> Ints:
    """The offsets of runs of whole cells, each with about the rows of one list."""
    items = cells.offsets[-1]
    ends = np.append(np.arange(0, items, _rows_in_a_list(items)), items)
    return np.unique(cells.offsets[cells.offsets.searchsorted(ends)])


def _is_crowded(catalogue: Catalogue, runs: Ints) -> Bools:
    """Whether a request where each run begins has many candidates."""
    cells, anywhere = catalogue.cells, np.array([np.inf])
    nearby = (cells.covering(point[None], anywhere) for point in catalogue.points[runs[:-1]])
    return np.array([cells.count(each) > MANY_ITEMS for each in nearby])


def _clusters(catalogue: Catalogue, metric: Metric, rows: Ints) -> Ints:
    """Each row's cluster. Those that suit the mean query come first, to lie together."""
    from sklearn.cluster import KMeans

    count = -(-len(rows) // _rows_in_a_list(len(catalogue)))
    fitted = np.random.default_rng(0).permutation(rows)[: _FITTED_FOR_EACH_LIST * count]
    means = KMeans(count, init="random", n_init=1, max_iter=_ROUNDS, random_state=0)
    means.fit(metric.coordinates(catalogue, fitted))
    found = np.concatenate(
        [means.predict(metric.coordinates(catalogue, part)) for part in _parts(rows)]
    )
    scores = np.bincount(means.labels_, metric.vectors(fitted) @ metric.queries.mean(0), count)
    appeal = scores / np.bincount(means.labels_, minlength=count).clip(1)
    ranks: Ints = np.argsort(np.argsort(-appeal))[found]
    return ranks


def _lists(catalogue: Catalogue, metric: Metric, numbers: Ints) -> Lists:
    """The lists of the rows that share a number, in order of that."""
    order, sizes = np.argsort(numbers, kind="stable").astype(np.int32), np.bincount(numbers)
    offsets = offsets_of(sizes[sizes > 0])
    means, spreads = [], []
    for start, end in pairwise(offsets):
        vectors = metric.vectors(order[start:end][:_ROWS_AT_ONCE])
        means.append(vectors.mean(0))
        spreads.append(np.sqrt((vectors @ metric.root).var(0).sum()))
    cells = Cells.of(offsets, catalogue.points[order], catalogue.radius_km[order])
    return Lists(order, cells, np.array(means), np.array(spreads))


def _parts(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
