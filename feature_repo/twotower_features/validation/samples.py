"""Samples of tables in which no user dominates, and hashes that outlast a library's upgrade."""

import numpy as np
import polars as pl

from twotower_core.data.dataset import TABLES, Dataset

_ROWS = 20_000
_EVENTS_OF_A_USER = 20


def sample_tables(dataset: Dataset) -> dict[str, pl.DataFrame]:
    """A sample of each table, by name."""
    return {name: sample(getattr(dataset, name)) for name in TABLES}


def sample(table: pl.DataFrame, rows: int = _ROWS) -> pl.DataFrame:
    """Random rows in random order, with few events of any one user."""
    drawn = table.sample(min(rows, table.height), shuffle=True, seed=0)
    if "user" not in drawn:
        return drawn
    return drawn.filter(pl.int_range(pl.len()).over("user") < _EVENTS_OF_A_USER)


def owners(table: pl.DataFrame) -> pl.Series:
    """The user or the item that each row is about. Rows with one owner are not independent."""
    return table["user" if "user" in table else "id"]


def stable_hash(text: pl.Series) -> pl.Series:
    """64 bits for each cell. The hash of polars changes between its versions."""
    from pandas.util import hash_array

    distinct = text.unique()
    hashes = hash_array(np.asarray(distinct.to_numpy(), object), categorize=False)
    return text.replace_strict(distinct, pl.Series(hashes), return_dtype=pl.UInt64)
