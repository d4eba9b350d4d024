"""Working on several columns at once. Most operations on one column use one core."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import polars as pl

_WORTH_THREADS = 20_000  # Rows.

_Column = TypeVar("_Column")
_Result = TypeVar("_Result")


def side_by_side(
    work: Callable[[_Column], _Result], columns: Iterable[_Column], rows: int
) -> list[_Result]:
    """The result for each column, or the error of the first that fails."""
    if rows < _WORTH_THREADS:
        return list(map(work, columns))
    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        return list(threads.map(work, columns))
