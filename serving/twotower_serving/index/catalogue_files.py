"""A catalogue and its popularity as a folder of files, in a snapshot or in an MLflow model."""

from pathlib import Path

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.feature_kinds import CATEGORY, TAGS
from twotower_core.data.market import ShardedMarket
from twotower_core.model.popularity import Popularity

_ZONE, ITEMS, _CELLS = "timezone", "items.parquet", "cells.npy"
_NORMALIZED = "normalized"  # Version 0.1 wrote no such mark.


def write_catalogue(market: ShardedMarket, folder: Path) -> Popularity:
    """Store a market's catalogue and its newest popularity, and return that."""
    popularity = Popularity.of(market, market.end)
    popularity.save(folder)
    market.catalogue.items.write_parquet(folder / ITEMS)
    np.save(folder / _CELLS, market.catalogue.cells.offsets)
    (folder / _ZONE).write_text(market.catalogue.timezone)
    (folder / _NORMALIZED).touch()
    return popularity


def read_catalogue(folder: Path) -> tuple[Catalogue, Popularity]:
    """What `write_catalogue` stored, with the rows in the order that any vectors share."""
    items = pl.read_parquet(folder / ITEMS, glob=False)
    if not (folder / _NORMALIZED).exists():
        items = _normalized(items)
    catalogue = Catalogue.in_order(items, np.load(folder / _CELLS), (folder / _ZONE).read_text())
    return catalogue, Popularity.load(folder)


def _normalized(items: pl.DataFrame) -> pl.DataFrame:
    """The items with their ids and values normalized. Ids that would merge stay apart."""
    kinds = {CATEGORY.dtype: CATEGORY, TAGS.dtype: TAGS}
    spelled = items.with_columns(
        kinds[each.dtype].column(each) for each in items if each.dtype in kinds
    )
    return spelled.with_columns(spelled["id"].zip_with(spelled["id"].is_unique(), items["id"]))
