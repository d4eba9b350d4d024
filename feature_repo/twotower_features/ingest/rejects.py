"""What reading left out and what it doubts, so that no row disappears silently."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import polars as pl

from twotower_core.runtime.files import atomic
from twotower_features.ingest.values.cells import as_written, to_labels

# Where a row came from. No header has these names.
FILE, ROW = "\0file", "\0row"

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

    def counts(self) -> dict[str, int]:
        counts: dict[str, int] = {}
        for entry in self.entries:
            reason = f"{entry.table}: {entry.reason}"
            counts[reason] = counts.get(reason, 0) + entry.rows.height
        return counts

    def without(self, columns: Mapping[str, str], is_hidden: IdTest) -> Self:
        """Less the rows of some ids. `columns` names the column of those ids, by table."""

        def shown(entry: SetAside) -> SetAside:
            column = columns.get(entry.table)
            if column is None or column not in entry.rows:
                return entry
            hidden = is_hidden(to_labels(entry.rows[column]).fill_null(""))
            return replace(entry, rows=entry.rows.filter(~hidden))

        return replace(self, entries=[shown(entry) for entry in self.entries])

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
