"""A snapshot of the items as arrays. Everywhere else, an item is its row here."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.hours import OpeningHours
from twotower_core.data.shelves import Shelves
from twotower_core.geo.cells import Cells, spatial_order
from twotower_core.geo.distance import to_points

NOT_LISTED = -1


@dataclass(frozen=True)
class Catalogue:
    """The items, in a geographic order that is always the same for the same items."""

    items: pl.DataFrame  # The columns of `Dataset.items`.
    timezone: str
    located: bool  # Whether any item has a place.
    points: Floats
    radius_km: Floats
    available: Bools
    listed: tuple[Ints, Ints] | None  # From (inclusive) and until (exclusive).
    hours: OpeningHours | None
    shelves: Shelves
    cells: Cells

    @classmethod
    def of(cls, items: pl.DataFrame, timezone: str) -> Self:
        items = items.sort("id")
        points = to_points(items["lat"].to_numpy(), items["lon"].to_numpy())
        order, cell_offsets = spatial_order(points)
        return cls.in_order(items[order], cell_offsets, timezone)

    @classmethod
    def in_order(cls, items: pl.DataFrame, cell_offsets: Ints, timezone: str) -> Self:
        """The catalogue that had these `items` and `cells.offsets`, in the same order."""
        lat, lon = items["lat"].to_numpy(), items["lon"].to_numpy()
        points = to_points(lat, lon)
        radius_km = items["radius_km"].fill_null(np.inf).cast(pl.Float32).to_numpy()

        listed = hours = None
        if items["listed_from"].count() or items["listed_until"].count():
            ever = np.iinfo(np.int64)
            listed = (
                items["listed_from"].dt.epoch("us").fill_null(ever.min).to_numpy(),
                items["listed_until"].dt.epoch("us").fill_null(ever.max).to_numpy(),
            )
        if items["hours"].count():
            hours = OpeningHours.of(items["hours"], lat, lon, timezone)

        return cls(
            items=items,
            timezone=timezone,
            located=items["lat"].count() > 0,
            points=points,
            radius_km=radius_km,
            available=items["available"].fill_null(True).to_numpy(),
            listed=listed,
            hours=hours,
            shelves=Shelves.of(items["groups"]),
            cells=Cells.of(cell_offsets, points, radius_km),
        )

    def __len__(self) -> int:
        return self.items.height

    @property
    def ids(self) -> pl.Series:
        return self.items["id"]

    @cached_property
    def row_of(self) -> dict[str, int]:
        """Each id's row, for a few ids at a time. `rows` is for columns."""
        return {item: row for row, item in enumerate(self.ids.to_list())}

    @cached_property
    def id_rank(self) -> Ints:
        """Where each row's id comes in the order of ids."""
        return self.ids.rank("ordinal").cast(pl.Int32).to_numpy()

    def rows(self, ids: pl.Series) -> Ints:
        """Each id's row, or `NOT_LISTED`."""
        rows = pl.int_range(len(self), dtype=pl.Int32, eager=True)
        return ids.replace_strict(self.ids, rows, default=NOT_LISTED).to_numpy()
