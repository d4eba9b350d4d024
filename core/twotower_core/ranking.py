"""The exact top k in reach, for one request or a million.

Shapes: B requests in a block, C candidate rows that the block shares.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.spatial import cKDTree

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.request_batch import Requests
from twotower_core.geo.distance import EARTH_RADIUS_KM
from twotower_core.model.score import ItemVectors, Queries, locate, score
from twotower_core.ragged import offsets_of, take_rows
from twotower_core.reach import candidates, reach

_GROUPS_PER_RESULT = 4
_PAIRS_IN_CACHE = 1 << 17
_PAIRS_AT_MOST = 1 << 22
_BLOCK_SIZES = (32, 1024)  # Fewer starve the matrix product; more are no longer neighbours.

# From a block's positions among the requests `[B]`, ascending rows `[C]` and the distances
# `[B, C]`, to finite float32 scores `[B, C]` that the caller may overwrite.
Scorer = Callable[[Ints, Ints, Floats | None], Floats]


@dataclass(frozen=True)
class Feeds:
    """Each request's items as a ragged array: best first, and equal scores by ascending row."""

    offsets: Ints
    rows: Ints
    score: Floats
    km: Floats  # NaN where either place is unknown.

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def take(self, requests: Ints) -> Self:
        offsets, at = take_rows(self.offsets, requests)
        return type(self)(offsets, self.rows[at], self.score[at], self.km[at])


def rank(
    catalogue: Catalogue,
    items: ItemVectors,
    requests: Requests,
    queries: Queries,
    k: int,
    *,
    available: Bools | None = None,
    excluded: tuple[Ints, Ints] | None = None,
    rows: Ints | None = None,
) -> Feeds:
    """Each request's best `k` items in reach under the model's full score, or all there are.

    `available` is as in `reach`. `excluded` is ragged: the rows that each request must not get.
    `rows`, ascending and distinct, limits the candidates of all requests.
    """

    def scorer(at: Ints, rows: Ints, km: Floats | None) -> Floats:
        block = queries if len(requests) == 1 else queries.take(at)
        return score(block, inner_products(block.vectors, items.vectors, rows), km, rows)

    return rank_by(
        scorer, catalogue, requests, k, available=available, excluded=excluded, rows=rows
    )


def rank_by(
    scorer: Scorer,
    catalogue: Catalogue,
    requests: Requests,
    k: int,
    *,
    available: Bools | None = None,
    excluded: tuple[Ints, Ints] | None = None,
    rows: Ints | None = None,
) -> Feeds:
    """`rank` under any score, such as a rule's."""

    def rank_block(at: Ints, block: Requests, rows: Ints) -> Feeds:
        if not len(rows):
            return _empty(len(at))
        near = reach(catalogue, block, rows, available)
        if excluded is not None:
            offsets, values = take_rows(excluded[0], at)
            near.mask[locate(offsets, excluded[1][values], rows)[:2]] = False
        scores = scorer(at, rows, near.km)
        offsets, best, columns = _top(scores, near.mask, k)
        km = np.full(len(best), np.nan, np.float32) if near.km is None else near.km.take(best)
        return Feeds(offsets, rows[columns], scores.take(best), km)

    def rows_for(block: Requests) -> Ints:
        return candidates(catalogue, block) if rows is None else rows

    if len(requests) == 0:
        return _empty(0)
    if len(requests) == 1:
        return rank_block(np.zeros(1, np.int64), requests, rows_for(requests))
    order, breaks = _neighbourly_order(catalogue, requests)
    blocks = _blocks(replace(requests, columns={}), np.split(order, breaks), rows_for)
    return _joined([rank_block(*block) for block in blocks]).take(np.argsort(order))


def inner_products(queries: Floats, items: Floats, rows: Ints) -> Floats:
    """`queries @ items[rows].T`, without the copy of `items[rows]` where that costs the most."""
    span = items[rows[0] : rows[-1] + 1]
    if len(span) == len(rows):
        products: Floats = queries @ span.T
    elif len(queries) == 1 and len(span) < 3 * len(rows):
        products = (queries @ span.T).take(rows - rows[0], axis=1)
    else:
        products = queries @ items.take(rows, axis=0).T
    return products


def _top(scores: Floats, mask: Bools, k: int) -> tuple[Ints, Ints, Ints]:
    """Ragged, best first: the offsets, the flat positions and the columns of each top `k`."""
    height, width = scores.shape
    if k < width:
        if not mask.all():  # A ceiling of either infinity: a masked write is four times slower.
            np.minimum(scores, (mask - np.float32(0.5)) * np.inf, out=scores)
        mask &= scores >= _floor(scores, k)
    best = mask.ravel().nonzero()[0]
    owner = best // width
    starts = owner * width

    # One integer sort orders by request, falling score and column: a float's bits order as it does.
    bits = scores.take(best).view(np.int32)
    falling = np.where(bits < 0, bits & 0x7FFFFFFF, -bits)
    shift = width.bit_length()
    keys = (((owner << 32) + falling) << shift) + (best - starts)
    keys.sort()
    columns = keys & ((1 << shift) - 1)

    offsets = owner.searchsorted(np.arange(height + 1))
    lengths = offsets[1:] - offsets[:-1]
    if lengths.max() > k:
        kept = np.arange(len(best)) - offsets[owner] < k
        offsets, starts, columns = offsets_of(np.minimum(lengths, k)), starts[kept], columns[kept]
    return offsets, starts + columns, columns


def _floor(scores: Floats, k: int) -> Floats:
    """`[B, 1]`: a score that `k` or a few more in each row reach.

    It is the k-th best among the maxima of interleaved groups, far cheaper than an `argpartition`.
    """
    height, width = scores.shape
    fold = max(width // (_GROUPS_PER_RESULT * k), 1)
    maxima: Floats = scores[:, : width - width % fold].reshape(height, fold, -1).max(axis=1)
    maxima.partition(-k, axis=1)
    return maxima[:, -k, None]


def _neighbourly_order(catalogue: Catalogue, requests: Requests) -> tuple[Ints, Ints]:
    """An order in which neighbours on one shelf are adjacent, and where it jumps elsewhere."""
    if catalogue.located:
        points = np.nan_to_num(requests.points)
        order = cKDTree(points, leafsize=2, balanced_tree=False).indices
    else:
        points, order = np.zeros((len(requests), 3)), np.arange(len(requests))
    order = order[np.argsort(requests.group[order], kind="stable")]
    hop_km = EARTH_RADIUS_KM * np.linalg.norm(np.diff(points[order], axis=0), axis=1)
    far = hop_km > 2 * np.median(catalogue.cells.radius_km)
    return order, np.flatnonzero(far | (np.diff(requests.group[order]) != 0)) + 1


def _blocks(
    requests: Requests, runs: list[Ints], rows_for: Callable[[Requests], Ints]
) -> Iterator[tuple[Ints, Requests, Ints]]:
    """Cut runs of neighbours into blocks, each sized by the number of candidates of the last."""
    size = _BLOCK_SIZES[0]
    for run in runs:
        while len(run):
            at = run[:size]
            block = requests.take(at)
            rows = rows_for(block)
            width = max(len(rows), 1)
            affordable = max(_PAIRS_AT_MOST // width, 1)
            size = min(max(_PAIRS_IN_CACHE // width, _BLOCK_SIZES[0]), _BLOCK_SIZES[1], affordable)
            if len(at) <= affordable:
                yield at, block, rows
                run = run[len(at) :]


def _joined(parts: list[Feeds]) -> Feeds:
    return Feeds(
        offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
        np.concatenate([part.rows for part in parts]),
        np.concatenate([part.score for part in parts]),
        np.concatenate([part.km for part in parts]),
    )


def _empty(requests: int) -> Feeds:
    nothing = np.zeros(0, np.float32)
    return Feeds(np.zeros(requests + 1, np.int64), np.zeros(0, np.int64), nothing, nothing)
