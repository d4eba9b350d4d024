"""Witnesses: some rows of a table as they were written, which are read again with each new chunk.

Much is decided for a column as a whole, such as whether the day comes before the month and what a
comma in a number means. A small file may not show it, and the witnesses of the earlier ones do.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Self

import polars as pl

from twotower_features.ingest.rejects import FILE, ROW
from twotower_features.ingest.sources.batches import Batch
from twotower_features.ingest.sources.grid import FLAWS
from twotower_features.ingest.sources.selection import FLAW
from twotower_features.ingest.values.cells import as_written

EARLIER = "an earlier file"  # Their `FILE` while they are read.

_ROWS = 2000
_OWN = _FROM, _USER, _DRAW = "\0from", "\0user", "\0draw"


@dataclass(frozen=True)
class Witnesses:
    rows: pl.DataFrame = field(default_factory=pl.DataFrame)

    def batches(self, beside: Batch) -> list[Batch]:
        """The witnesses as a batch to stack with others, or no batch if there are none."""
        if self.rows.is_empty():
            return []
        rows = self.rows.drop(_OWN).with_row_index(ROW)
        for name, dtype in beside.rows.schema.items():
            if isinstance(dtype, pl.Categorical) and rows.schema.get(name) == pl.String:
                rows = rows.with_columns(pl.col(name).cast(dtype))
        rows = rows.with_columns(pl.lit(None, FLAWS).alias(FLAW))
        return [Batch(EARLIER, [], rows, True, beside.continued_by)]

    def redrawn(self, raw: pl.DataFrame, sound: pl.DataFrame) -> Self:
        """A random draw from these and from a chunk's `sound` rows. `raw` has the cells of both."""
        drawn = sound.select(FILE, ROW, pl.col("user").alias(_USER))
        drawn = drawn.with_columns(drawn.select(ROW, _USER).hash_rows().alias(_DRAW))
        drawn = drawn.bottom_k(_ROWS, by=_DRAW).unique([FILE, ROW])
        cells = raw.filter(pl.col(ROW).is_in(drawn[ROW].implode())).join(drawn, on=[FILE, ROW])
        rows = [cells.with_columns(pl.col(FILE).cast(pl.String).alias(_FROM))]
        if not self.rows.is_empty():
            rows.append(raw.tail(len(self.rows)).hstack(self.rows.select(_OWN)))
        chosen = pl.concat(rows, how="diagonal").bottom_k(_ROWS, by=_DRAW).drop(FILE, ROW)
        return type(self)(pl.DataFrame(map(_storable, chosen)))

    def only_from(self, origins: Collection[str]) -> Self:
        return self._where(pl.col(_FROM).is_in(list(origins)))

    def without_users(self, users: Collection[str]) -> Self:
        return self._where(~pl.col(_USER).is_in(list(users)))

    def _where(self, condition: pl.Expr) -> Self:
        return self if self.rows.is_empty() else type(self)(self.rows.filter(condition))


def _storable(column: pl.Series) -> pl.Series:
    return as_written(column) if isinstance(column.dtype, pl.Categorical | pl.Object) else column
