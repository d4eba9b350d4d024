"""Random draws for whole columns at once."""

import numpy as np
import polars as pl
from numpy.random import Generator

from twotower_core.arrays import Floats, Ints


class Choices:
    """A table of weights. Its last axis is what is drawn, and the others count as its rows."""

    def __init__(self, weights: Floats) -> None:
        self.width = weights.shape[-1]
        shares = np.cumsum(weights.reshape(-1, self.width) + 1e-12, axis=1, dtype=np.float64)
        self._ladder = (shares / shares[:, -1:] + np.arange(len(shares))[:, None]).ravel()

    def draw(self, rng: Generator, rows: Ints) -> Ints:
        """For each of `rows`, a column, drawn in proportion to that row's weights."""
        height, first = rows + rng.random(len(rows)), rows * self.width
        # A binary search of all rows in step, which is faster than `searchsorted` on the table.
        rung, span = first.copy(), self.width
        while half := span // 2:
            rung += (self._ladder[half - 1 :].take(rung) <= height) * half
            span -= half
        columns: Ints = rung - first
        return columns


def numbered(prefix: str, count: int, rows: range | None = None) -> pl.Series:
    """Ids that sort in their own order, such as `s01` to `s12`: all `count`, or some `rows`."""
    rows = rows or range(count)
    numbers = pl.int_range(rows.start + 1, rows.stop + 1, eager=True).cast(pl.String)
    return prefix + numbers.str.zfill(len(str(count)))
