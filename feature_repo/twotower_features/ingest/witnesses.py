"""Witnesses: some rows of a table as they were written, which are read again with each new chunk.

Much is decided for a column as a whole, such as whether the day comes before the month and what a
comma in a number means. A small file may not show it, and the witnesses of the earlier ones do. If
the witnesses then come out otherwise than they did, the earlier rows were misread.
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

EARLIER = "an earlier file"  # Their `FILE` while they are read. `ROW` is then their position.

_ROWS = 2000
_TELLING = r"[,;|\[{]"  # A rare cell with one of these may decide how its column is read.
_CELLS_LOOKED_AT, _SHAPES_OF_A_COLUMN = 5000, 20
_OWN = _FROM, _USER, _DRAW, _MEANING = "\0from", "\0user", "\0draw", "\0meaning"
_PLACE = [FILE, ROW]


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

    def agree_with(self, sound: pl.DataFrame) -> bool:
        """Whether they come out as they did, among the `sound` rows of a chunk read with them."""
        if self.rows.is_empty():
            return True
        meanings = _meanings(sound.filter(pl.col(FILE).cast(pl.String) == EARLIER))
        return meanings.sort(ROW)[_MEANING].equals(self.rows[_MEANING])

    def redrawn(self, raw: pl.DataFrame, sound: pl.DataFrame) -> Self:
        """A draw from a chunk and these, given the cells of both and those rows that are sound."""
        raw, own = raw.head(len(raw) - len(self.rows)), raw.tail(len(self.rows))
        # A row with no kind tells only that. The lowest draws stay.
        draw = pl.struct(ROW, "user").hash() // 4 + 2**62
        draw = draw + pl.col("kind").is_null().cast(pl.UInt64) * 2**62 if "kind" in sound else draw
        drawn = sound.select(*_PLACE, draw.alias(_DRAW)).bottom_k(_ROWS, by=_DRAW)
        drawn = pl.concat([_telling(raw), drawn]).sort(_DRAW).unique(_PLACE, keep="first")
        rows = [_at(raw, drawn).with_columns(pl.col(FILE).cast(pl.String).alias(_FROM))]
        if len(own):
            rows.append(own.hstack(self.rows.select(_FROM, _DRAW)))
        chosen = pl.concat(rows, how="diagonal")
        chosen = chosen.join(_meanings(_at(sound, chosen.select(_PLACE))), on=_PLACE)
        chosen = chosen.sort(_DRAW).unique(_DRAW, keep="first", maintain_order=True).head(_ROWS)
        return type(self)(pl.DataFrame(map(_storable, chosen.drop(_PLACE))))

    def only_from(self, origins: Collection[str]) -> Self:
        return self._where(pl.col(_FROM).is_in(list(origins)))

    def without_users(self, users: Collection[str]) -> Self:
        return self._where(~pl.col(_USER).is_in(list(users)))

    def _where(self, condition: pl.Expr) -> Self:
        return self if self.rows.is_empty() else type(self)(self.rows.filter(condition))


def _at(rows: pl.DataFrame, places: pl.DataFrame) -> pl.DataFrame:
    return rows.filter(pl.col(ROW).is_in(places[ROW].implode())).join(places, on=_PLACE)


def _telling(raw: pl.DataFrame) -> pl.DataFrame:
    """Where some cells are that have telling marks, each with a low draw that its shape decides."""
    found = [raw.clear().select(*_PLACE, pl.lit(0, pl.UInt64).alias(_DRAW)).clear()]
    for cells in (column for column in raw.drop(_PLACE) if column.dtype == pl.String):
        at = cells.str.contains(_TELLING).arg_true().head(_CELLS_LOOKED_AT)
        shapes = cells[at].str.replace_all(r"\d", "9").str.replace_all(r"[\p{L}\s]+", "a")
        rows = raw.select(_PLACE)[at].with_columns(((cells.name + shapes).hash() // 4).alias(_DRAW))
        found.append(rows.unique(_DRAW, keep="first").bottom_k(_SHAPES_OF_A_COLUMN, by=_DRAW))
    return pl.concat(found)


def _meanings(sound: pl.DataFrame) -> pl.DataFrame:
    """For each place of some sound rows, their user and a digest of what was read there."""
    values = sound.drop(_PLACE)
    digests = pl.DataFrame(as_written(values[name]) for name in sorted(values.columns)).hash_rows()
    rows = sound.select(*_PLACE, pl.col("user").alias(_USER), digests.alias(_MEANING))
    return rows.group_by(_PLACE).agg(pl.first(_USER), pl.sum(_MEANING))


def _storable(column: pl.Series) -> pl.Series:
    return as_written(column) if isinstance(column.dtype, pl.Categorical | pl.Object) else column
