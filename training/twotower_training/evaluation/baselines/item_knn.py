"""Item-based nearest neighbours: items are alike if the same users chose them."""

import numpy as np
from scipy.sparse import csr_array

from twotower_core.arrays import Ints
from twotower_core.data.event_log import EventLog
from twotower_core.data.history import History
from twotower_core.ragged import owners_of

HISTORY = 50  # A user's newest events, both to learn from and to recommend from.
_NEIGHBOURS = 100
_MOST_PAIRS = 10_000_000  # Of one user's items. A larger log is represented by some of its users.
_SHRINKAGE = 5  # Keeps two items that one user shares from looking the same.
_HALF_LIFE_EVENTS = 10


def item_neighbours(log: EventLog, past: Ints, items: int) -> csr_array:
    """`[items, items]`: the cosine of each item with its nearest others, from some events."""
    user = owners_of(log.offsets)[past]
    newest = user.searchsorted(user, side="right") - np.arange(len(user)) <= HISTORY
    ones = np.ones(newest.sum(), np.float32)
    chosen = csr_array((ones, (user[newest], log.item[past[newest]])), (len(log.user_ids), items))
    chosen.data[:] = 1
    chosen = chosen[:: 1 + int((np.diff(chosen.indptr).astype(np.int64) ** 2).sum()) // _MOST_PAIRS]

    together = (chosen.T @ chosen).tocsr()
    norm = np.sqrt(together.diagonal())
    item, other = owners_of(together.indptr), together.indices
    cosine = together.data / (norm[item] * norm[other] + _SHRINKAGE) * (item != other)
    order = np.argsort(item - cosine.astype(np.float64))  # By item, then nearest first.
    kept = order[
        (np.arange(len(order)) - together.indptr[item] < _NEIGHBOURS) & (cosine[order] > 0)
    ]
    return csr_array((cosine[kept], (item[kept], other[kept])), (items, items))


def neighbour_scores(neighbours: csr_array, history: History) -> csr_array:
    """`[requests, items]`: each item's likeness to a history, whose newest events count most."""
    request = owners_of(history.offsets)
    age = np.arange(len(request)) - history.offsets[request]
    weight = history.weight * np.exp2(-age / _HALF_LIFE_EVENTS)
    shape = len(history.offsets) - 1, neighbours.shape[0]
    return csr_array((weight, (request, history.item)), shape) @ neighbours
