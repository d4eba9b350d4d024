"""A batch of requests, as columns. A training example and a live call look the same."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_core.geo.distance import to_points


@dataclass(frozen=True)
class Requests:
    time: Ints
    lat: Floats  # NaN where the place is unknown.
    lon: Floats
    max_km: Floats  # Infinite where the request sets no limit.
    group: Ints  # A code of `Catalogue.shelves`, or `NO_GROUP`.
    # `query`, `context.*` and `user.*`, typed as in a `Dataset`. A column left out is all null.
    columns: Mapping[str, pl.Series]

    def __len__(self) -> int:
        return len(self.time)

    @cached_property
    def points(self) -> Floats:
        return to_points(self.lat, self.lon)

    def take(self, rows: Ints) -> Self:
        return type(self)(
            self.time[rows],
            self.lat[rows],
            self.lon[rows],
            self.max_km[rows],
            self.group[rows],
            {name: column.gather(rows) for name, column in self.columns.items()},
        )
