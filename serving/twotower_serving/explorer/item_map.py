"""Where the explorer draws each item, and what it says of it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from twotower_core.arrays import Floats, Ints
from twotower_core.data.areas import areas_at
from twotower_core.data.catalogue import Catalogue
from twotower_core.model.projection import flatten
from twotower_serving.index.index import Index

MOST_DOTS = 2500
_MOST_AREAS = 200
_LONGEST_TEXT = 120
_CITY = "item.city"  # A feature of this name gives areas their names.


class Place(BaseModel):
    """Longitude and latitude, or a position by taste where no item has a location."""

    x: float | None
    y: float | None


class Area(Place):
    name: str
    items: int


class Card(Place):
    id: str
    label: str
    about: str


@dataclass(frozen=True)
class ItemMap:
    catalogue: Catalogue
    about: pl.Expr
    x: Floats
    y: Floats
    shuffled: Ints  # A crowded view shows the first of these, so zooming in only adds dots.

    @classmethod
    def of(cls, index: Index) -> Self:
        catalogue = index.catalogue
        if catalogue.located:
            x, y = catalogue.items.select("lon", "lat").to_numpy().T
        else:
            x, y = flatten(index.release.exported(index.items.vectors)).T
        shuffled = np.random.default_rng(0).permutation(len(catalogue))
        return cls(catalogue, _about(index), x, y, shuffled)

    def cards(self, rows: Ints) -> list[dict[str, Any]]:
        """The fields of a `Card` for each row."""
        items = self.catalogue.items[rows].with_columns(x=self.x[rows], y=self.y[rows])
        return items.select(
            "id",
            pl.col("x", "y").fill_nan(None),
            label=pl.coalesce("label", "Item " + pl.col("id")).str.head(_LONGEST_TEXT),
            about=self.about.str.head(_LONGEST_TEXT),
        ).to_dicts()

    def within(self, x: float, y: float, across: float, up: float) -> Ints:
        """At most `MOST_DOTS` rows in the box around a place, which may span the date line."""
        inside = (np.abs((self.x - x + 180) % 360 - 180) <= across) & (np.abs(self.y - y) <= up)
        rows: Ints = self.shuffled[inside[self.shuffled]]
        return rows[:MOST_DOTS]

    @cached_property
    def areas(self) -> list[Area]:
        """The largest first, each placed at the item nearest to its middle."""
        items = self.catalogue.items
        area = areas_at(self.catalogue, self.catalogue.points)
        off_centre = sum((pl.col(axis) - pl.col(axis).median()).abs() for axis in ("lat", "lon"))
        city = pl.col(_CITY).drop_nulls().mode().min() if _CITY in items else pl.lit(None)
        areas = (
            items.with_columns(area)
            .drop_nulls("lat")
            .group_by("area")
            .agg(
                x=pl.col("lon").sort_by(off_centre).first(),
                y=pl.col("lat").sort_by(off_centre).first(),
                items=pl.len(),
                city=city,
            )
            .with_columns(name=pl.coalesce("city", "area"))
            .sort("items", "name", descending=[True, False])
        )
        return [Area(**each) for each in areas.head(_MOST_AREAS).iter_rows(named=True)]


def _about(index: Index) -> pl.Expr:
    """A line under an item's name: its first category in words, and its first few tags."""
    features, items = index.release.signature.items.feature_columns, index.catalogue.items
    categories, tags = (
        [name for name in features if features[name] == kind and name in items and name != _CITY]
        for kind in ("category", "tags")
    )
    worded = [pl.when(pl.col(name).str.contains(r"\p{L}")).then(name) for name in categories]
    return pl.concat_str(
        pl.coalesce(*worded, pl.lit(None, pl.String)),
        *(pl.col(name).list.head(3).list.join(", ").replace("", None) for name in tags[:1]),
        separator=" · ",
        ignore_nulls=True,
    )
