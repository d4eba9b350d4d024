"""Samples of tables in which no user dominates."""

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
