"""Working on several columns at once. Most operations on one column use one core."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import polars as pl

_WORTH_THREADS = 20_000  # Rows.


def side_by_side[Column, Result](
    work: Callable[[Column], Result], columns: Iterable[Column], rows: int
) -> list[Result]:
    """The result for each column, or the error of the first that fails."""
    if rows < _WORTH_THREADS:
        return list(map(work, columns))
    with ThreadPoolExecutor(pl.thread_pool_size()) as threads:
        return list(threads.map(work, columns))
