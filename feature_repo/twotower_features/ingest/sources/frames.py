"""A pandas or polars frame that stands in for a file."""

from typing import Any

import polars as pl

from twotower_core.errors import InputError
from twotower_features.ingest.sources.grid import Grid


def frame_grid(frame: Any) -> Grid:
    """A pandas index that has a name is a column too."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return Grid.of(frame.lazy())
    if not hasattr(frame, "reset_index"):
        raise InputError(f"A frame must be from pandas or polars, not a {type(frame).__name__}.")
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    names = [str(name) for name in frame.columns]
    return Grid.of_columns(names, [_from_pandas(column) for _, column in frame.items()])


def _from_pandas(column: Any) -> pl.Series:
    if getattr(column.dtype, "tz", None):
        column = column.dt.tz_convert("UTC")
    try:
        return pl.Series(pl.from_pandas(column))
    except TypeError, ValueError, OverflowError:  # Python objects of several types.
        return pl.Series(pl.from_pandas(column.astype("string")))
