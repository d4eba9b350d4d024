"""What reading left out and what it doubts, so that no row disappears silently."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import polars as pl

from twotower_core.runtime.files import atomic
from twotower_features.ingest.personal import PersonalColumns
from twotower_features.ingest.sources import grid
from twotower_features.ingest.sources.selection import ROW as ROW
from twotower_features.ingest.values.cells import as_written, to_labels

FILE = "\0file"  # With `ROW`, where a row came from. No header has this name.

# In such a row, any cell may be in the wrong column.
_SHIFTED = (grid.OVERFLOW, grid.OPEN_QUOTE, grid.INSIDE_QUOTES, grid.ABOVE_HEADER)

IdTest = Callable[[pl.Series], pl.Series]


@dataclass(frozen=True)
class SetAside:
    table: str
    reason: str
    rows: pl.DataFrame
    fault: str | None  # The first case and the remedy, unless these rows are to be expected.


@dataclass(frozen=True)
class Rejects:
    entries: list[SetAside] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    rows_read: dict[str, int] = field(default_factory=dict)  # By table, up to any cutoff.

    def assert_accounted_for(self, table: str, used: int) -> None:
        """Every row that was read of a table is either used or set aside."""
        aside = sum(entry.rows.height for entry in self.entries if entry.table == table)
        read = self.rows_read[table]
        assert read == used + aside, f"{table}: {read} rows read, {used} used, {aside} set aside"

    def counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for entry in self.entries:
            reason = f"{entry.table}: {entry.reason}"
            counts[reason] = counts.get(reason, 0) + entry.rows.height
        return counts

    def without(self, personal: Mapping[str, PersonalColumns], is_erased: IdTest) -> Self:
        """Less the rows of erased users. A row that may be anybody's keeps only its origin."""

        def cleared(entry: SetAside) -> SetAside:
            columns, rows = personal.get(entry.table, PersonalColumns()), entry.rows
            ids = [rows[name] for name in columns.ids if name in rows]
            if ids:
                erased = [is_erased(to_labels(as_written(each)).fill_null("")) for each in ids]
                rows = rows.filter(~pl.any_horizontal(erased))
            if columns.rows_are_personal and (not ids or entry.reason in _SHIFTED):
                rows = rows.select(FILE, ROW)
            return replace(entry, rows=rows)

        return replace(self, entries=[cleared(entry) for entry in self.entries])

    def write(self, path: Path) -> None:
        """A CSV file of the rows set aside: their origin, the reason, and the cells read."""
        origin = {"table": pl.String, "file": pl.String, "row": pl.UInt32, "reason": pl.String}
        parts = [pl.DataFrame(schema=origin)]
        for entry in self.entries:
            cells = (
                as_written(column).alias(
                    f"{column.name}_" if column.name in origin else column.name
                )
                for column in entry.rows.drop(FILE, ROW)
            )
            parts.append(
                entry.rows.select(
                    *cells,
                    table=pl.lit(entry.table),
                    file=pl.col(FILE).cast(pl.String),
                    row=ROW,
                    reason=pl.lit(entry.reason),
                )
            )
        with atomic(path) as draft:
            spreadsheet_safe(pl.concat(parts, how="diagonal")).write_csv(draft)


def spreadsheet_safe(frame: pl.DataFrame) -> pl.DataFrame:
    """With an apostrophe before any text that a spreadsheet would run as a formula."""

    def quoted(text: pl.Series) -> pl.Series:
        is_formula = text.str.contains(r"^[-+=@\t\r]") & ~text.str.contains(r"^[-+][0-9.,]+$")
        return ("'" + text).zip_with(is_formula, text)

    names = quoted(pl.Series(frame.columns, dtype=pl.String))
    return pl.DataFrame(
        (quoted(column) if column.dtype == pl.String else column).alias(name)
        for name, column in zip(names, frame, strict=True)
    )
