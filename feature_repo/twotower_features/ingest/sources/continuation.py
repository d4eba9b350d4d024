"""Exports that write what an order or a product has once, on its first row, as Shopify's do."""

import polars as pl

from twotower_features.ingest.sources.grid import Grid
from twotower_features.ingest.values.cells import trimmed

_ROWS_SAMPLED = 2000
_KEYS_TRIED = 6
_COLUMNS_SAMPLED = 200
_WITNESSES = 2


def continued_by(grid: Grid) -> str | None:
    """The column whose value a row repeats to continue the row above, if the grid has such rows.

    Other columns must bear it out, by being full on every first row and empty on every other.
    """
    columns = [str(at) for at in range(min(len(grid.header), _COLUMNS_SAMPLED))]
    keys = grid.cells.select(columns[:_KEYS_TRIED]).head(_ROWS_SAMPLED).collect()
    repeats = {
        key.name: (key == key.shift()).fill_null(False)
        for key in map(trimmed, keys)
        if not key.dtype.is_nested() and key.dtype != pl.Object
    }
    if not any(each.any() for each in repeats.values()):
        return None
    sample = grid.cells.select(columns).head(_ROWS_SAMPLED).collect()
    empty = [
        trimmed(column).is_null()
        for column in sample
        if column.has_nulls() or column.dtype == pl.String
    ]
    for at, continues in repeats.items():
        if continues.any() and sum((each == continues).all() for each in empty) >= _WITNESSES:
            return grid.header[int(at)] or None
    return None
