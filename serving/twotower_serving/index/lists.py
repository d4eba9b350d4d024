"""Inverted lists: a division of the items, so that a search visits only a few parts.

Shapes: N catalogue rows, L lists, W columns in a vector.
"""

import io
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.request_batch import Requests
from twotower_core.geo.cells import Cells
from twotower_core.geo.distance import arc_km
from twotower_core.model.score import Queries, distance_term
from twotower_core.ragged import owners_of
from twotower_core.reach import reach

MANY_ITEMS = 10_000  # With at most this many candidates, a search is exact.
MEASURED_K = 100  # The length of feed that an effort is set for.

_SPREADS = 0.5  # Of two lists with one mean, the more varied has the better items.
_ENOUGH, _MOST_WIDENING = 0.8, 8


@dataclass(frozen=True)
class Eligible:
    """What one request may be offered: the items in reach that are available and not excluded."""

    catalogue: Catalogue
    request: Requests
    available: Bools
    excluded: Ints

    @property
    def ragged_exclusions(self) -> tuple[Ints, Ints] | None:
        """`excluded`, as `rank` takes it."""
        return (np.array([0, len(self.excluded)]), self.excluded) if len(self.excluded) else None

    def among(self, rows: Ints) -> tuple[Ints, Floats | None]:
        """The eligible ones of some rows, and their distances as `[1, rows]`."""
        near = reach(self.catalogue, self.request, rows, self.available)
        mask = near.mask[0] & ~np.isin(rows, self.excluded) if len(self.excluded) else near.mask[0]
        return rows[mask], None if near.km is None else near.km[:, mask]


@dataclass(frozen=True)
class Shortlist:
    """The eligible rows that a search considers, in ascending order."""

    rows: Ints
    km: Floats | None
    lists: Ints  # Those to search. They hold every row but, perhaps, the user's own.


@dataclass(frozen=True)
class Lists:
    order: Ints  # [N]: the catalogue rows, list by list.
    cells: Cells  # Each list's run of `order`, and the ball around its items.
    mean: Floats  # [L, W]
    spread: Floats  # [L]: the standard deviation of its items' inner products with a query.
    effort: int | None = None  # The eligible items to shortlist. None if a search must be exact.
    overlap: float = 1.0  # The share of the exact answers that sample requests got at that effort.

    def __len__(self) -> int:
        return len(self.mean)

    @cached_property
    def list_of(self) -> Ints:
        """[N]: each row's list."""
        numbers = np.empty(len(self.order), np.int32)
        numbers[self.order] = owners_of(self.cells.offsets)
        return numbers

    def holding(self, rows: Ints) -> Ints:
        """The lists that hold some rows."""
        return np.flatnonzero(np.bincount(self.list_of[rows]))

    def shortlist(self, eligible: Eligible, query: Queries, k: int) -> Shortlist:
        """The user's own items, and the most promising lists until they have enough eligible ones.

        That is always more than `k`, or else every list in reach, so a feed is never short.
        """
        assert self.effort
        wanted = visited = self.effort * max(1, k / MEASURED_K)
        lists = self._by_promise(eligible, query)
        sizes = self.cells.sizes[lists].cumsum()
        while True:
            taken = lists[: sizes.searchsorted(visited) + 1]
            rows = np.sort(np.append(self.order[self.cells.rows(taken)], query.repeat_rows))
            rows, km = eligible.among(rows[np.diff(rows, prepend=-1) > 0])
            if len(rows) >= max(k, _ENOUGH * wanted) or len(taken) == len(lists):
                return Shortlist(rows, km, taken)
            visited *= min(max(k + 1, wanted) / max(len(rows), 1), _MOST_WIDENING)

    def to_bytes(self) -> bytes:
        cells, file = self.cells, io.BytesIO()
        geometry = cells.offsets, cells.centre, cells.extent_km, cells.radius_km
        effort = np.array([self.effort or 0, self.overlap])
        np.savez(file, self.order, self.mean, self.spread, effort, *geometry)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        order, mean, spread, (effort, overlap), *geometry = np.load(io.BytesIO(content)).values()
        return cls(order, Cells(*geometry), mean, spread, int(effort) or None, float(overlap))

    def _by_promise(self, eligible: Eligible, query: Queries) -> Ints:
        """The lists in reach, by the falling score that their best items may be expected to get."""
        request, cells = eligible.request, self.cells
        promise = self.mean @ query.vectors[0] + _SPREADS * self.spread
        if not eligible.catalogue.located:
            return np.argsort(-promise)
        lists = cells.covering(request.points, request.max_km)
        km = arc_km(request.points @ cells.centre[lists].T) - cells.extent_km[lists] / 2
        order: Ints = np.argsort(-promise[lists] - distance_term(query, km)[0])
        return lists[order]
