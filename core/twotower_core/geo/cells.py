"""Geographic cells: the leaves of a k-d tree, so that they are small where items are dense."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.spatial import cKDTree

from twotower_core.arrays import Floats, Ints
from twotower_core.geo.distance import EARTH_RADIUS_KM
from twotower_core.ragged import offsets_of, ranges

ITEMS_PER_CELL = 192
_SLACK_KM = 0.01  # Covers rounding: a cell too many costs nothing, a cell too few loses items.


def spatial_order(points: Floats, per_cell: int = ITEMS_PER_CELL) -> tuple[Ints, Ints]:
    """An order in which neighbours are adjacent, and the offsets of its cells.

    Points with no place come last, as one cell.
    """
    unknown = np.isnan(points[:, 0])
    located = np.flatnonzero(~unknown)
    sizes = []
    if len(located):
        tree = cKDTree(points[located], leafsize=per_cell, balanced_tree=False)
        located = located[tree.indices]
        nodes = [tree.tree]
        while nodes:
            node = nodes.pop()
            if node.lesser is None:
                sizes.append(node.children)
            else:
                nodes += [node.greater, node.lesser]
    if unknown.any():
        sizes.append(unknown.sum())
    return np.append(located, np.flatnonzero(unknown)), offsets_of(np.array(sizes, np.int64))


@dataclass(frozen=True)
class Cells:
    """Runs of adjacent catalogue rows, each inside a ball around its centre."""

    offsets: Ints
    centre: Floats
    extent_km: Floats
    radius_km: Floats  # The longest radius of any item in the cell.

    @classmethod
    def of(cls, offsets: Ints, points: Floats, radius_km: Floats) -> Self:
        starts = offsets[:-1]
        centre = np.minimum.reduceat(points, starts) + np.maximum.reduceat(points, starts)
        centre /= np.linalg.norm(centre, axis=1, keepdims=True)
        cosine = (points * np.repeat(centre, np.diff(offsets), axis=0)).sum(axis=1)
        extent_km = EARTH_RADIUS_KM * np.arccos(np.minimum.reduceat(cosine, starts).clip(-1, 1))
        return cls(offsets, centre, extent_km + _SLACK_KM, np.maximum.reduceat(radius_km, starts))

    def covering(self, points: Floats, max_km: Floats) -> Ints:
        """The cells that may hold an item in reach of any of some requests."""
        cosine = points @ self.centre.T
        cells: Ints = (~(cosine.max(axis=0) < self._least_cosine)).nonzero()[0]
        if np.isfinite(max_km).any():
            km = EARTH_RADIUS_KM * np.arccos(cosine[:, cells].clip(-1, 1))
            cells = cells[~(km - self.extent_km[cells] > max_km[:, None]).all(axis=0)]
        return cells

    def rows(self, cells: Ints) -> Ints:
        return ranges(self.offsets[cells], self.sizes[cells])

    def count(self, cells: Ints) -> int:
        """How many rows some cells have."""
        return int(self.sizes[cells].sum())

    @cached_property
    def sizes(self) -> Ints:
        return np.diff(self.offsets)

    @cached_property
    def _least_cosine(self) -> Floats:
        """Of the angle between a cell's centre and any place that its items reach."""
        angle = (self.extent_km + self.radius_km) / EARTH_RADIUS_KM
        return np.where(angle < np.pi, np.cos(np.minimum(angle, np.pi)), -np.inf)
