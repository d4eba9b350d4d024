"""Milvus partitions: runs of neighbouring cells, so that a search names only those it needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from twotower_core.arrays import Ints
from twotower_core.geo.cells import Cells

MOST = 999  # A Milvus collection takes 1,024.
_USUAL_ROWS = 256


@dataclass(frozen=True)
class Partitions:
    offsets: Ints  # Partition `p` holds the catalogue rows from `offsets[p]` to `offsets[p + 1]`.

    @classmethod
    def of(cls, cells: Cells) -> Self:
        rows = cells.offsets[-1]
        ends = np.append(np.arange(0, rows, max(_USUAL_ROWS, -(-rows // MOST))), rows)
        return cls(np.unique(cells.offsets[cells.offsets.searchsorted(ends)]))

    def __iter__(self) -> Iterator[tuple[str, range]]:
        for number in range(len(self.offsets) - 1):
            yield f"p{number}", range(self.offsets[number], self.offsets[number + 1])

    def holding(self, rows: Ints) -> tuple[list[str], int]:
        """The partitions that hold some ascending rows, and how many rows they have in all."""
        numbers = np.flatnonzero(np.diff(rows.searchsorted(self.offsets)))
        sizes = self.offsets[numbers + 1] - self.offsets[numbers]
        return [f"p{number}" for number in numbers.tolist()], int(sizes.sum())
