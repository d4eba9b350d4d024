"""What each format's reader yields: a stretch of rows under a header, not yet parsed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import polars as pl

from twotower_features.ingest.values.nested import fields_of

BATCH_ROWS = 1 << 20
NO_ROWS = pl.Series(dtype=pl.UInt32)

# Why a row cannot be used as it stands.
OVERFLOW = "with more cells than the header"
OPEN_QUOTE = "with a quote that does not close its cell"
INSIDE_QUOTES = "inside a quoted cell that spans lines"
ABOVE_HEADER = "above the header"
NOT_DATA = "with totals or a repeated header"
FLAWS = pl.Enum([OVERFLOW, OPEN_QUOTE, INSIDE_QUOTES, ABOVE_HEADER, NOT_DATA])


Form = Literal["text", "workbook", "json", "typed", "database"]


@dataclass(frozen=True)
class Grid:
    """But for text, `cells` can be collected only until the reader is asked for another grid."""

    header: list[str]
    cells: pl.LazyFrame  # Named by position. A column past the header holds any overflow.
    rows: pl.Series | int  # Each row's number as a spreadsheet or an editor shows it, or the first.
    flaws: pl.Series | None = None
    form: Form = "typed"
    is_last: bool = True  # What people edit may end in a row of totals.
    warnings: tuple[str, ...] = ()
    is_tidy: bool = False  # No cell is padded, empty text or too long, so none need be looked at.

    @property
    def is_empty(self) -> bool:
        """Whether it is known to have a header and no rows."""
        return isinstance(self.rows, pl.Series) and self.rows.is_empty()

    @classmethod
    def of(cls, frame: pl.LazyFrame, rows: pl.Series | int = 1, form: Form = "typed") -> Self:
        """A typed table. Its nested fields are columns too, such as `address.lat`."""
        fields = fields_of(frame.collect_schema())
        cells = frame.select(field.alias(str(at)) for at, field in enumerate(fields.values()))
        return cls(list(fields), cells, rows, form=form)

    @classmethod
    def of_columns(
        cls,
        names: Sequence[str],
        columns: Sequence[pl.Series],
        rows: pl.Series | int = 1,
        form: Form = "typed",
    ) -> Self:
        """The same from columns whose names may repeat, as those of a query may."""
        grid = cls.of(pl.LazyFrame({str(at): each for at, each in enumerate(columns)}), rows, form)
        paths = (name.partition(".") for name in grid.header)
        return replace(grid, header=[names[int(at)] + dot + path for at, dot, path in paths])


def numbered(frames: Iterable[pl.DataFrame], form: Form = "typed") -> Iterator[Grid]:
    """The grids of a typed table that comes in parts."""
    row = 1
    for frame in frames:
        yield Grid.of(frame.lazy(), row, form)
        row += frame.height
