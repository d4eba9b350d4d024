"""How alike two items are: the cosine of the angle between their towers' vectors."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from twotower_core.arrays import Floats, Ints
from twotower_core.model.score import ItemVectors, Queries
from twotower_core.ranking import inner_products


@dataclass(frozen=True)
class Cosine:
    items: ItemVectors
    dimensions: int

    def directions(self, rows: Ints) -> Floats:
        """Some items' vectors at length 1, with zeros for the columns that are not the tower's."""
        directions = self.items.vectors[rows] / self._lengths[rows, None]
        directions[:, self.dimensions :] = 0
        return directions

    def queries(self, rows: Ints) -> Queries:
        """Queries for the items like some items, which have no distance or repeat term."""
        return Queries.of_vectors(self.directions(rows))

    def between(self, directions: Floats, rows: Ints) -> Floats:
        """`[directions, rows]`, for ascending rows."""
        return inner_products(directions, self.items.vectors, rows) / self._lengths[rows]

    @cached_property
    def _lengths(self) -> Floats:
        tower = self.items.vectors[:, : self.dimensions]
        lengths: Floats = np.sqrt(np.einsum("ij,ij->i", tower, tower)).clip(1e-12)
        return lengths
