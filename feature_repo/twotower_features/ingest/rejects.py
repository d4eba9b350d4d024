"""What reading left out and what it doubts, so that no row disappears silently."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

import polars as pl
from pydantic import BaseModel

from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.runtime.storage import Storage
from twotower_core.spec.tables import Source
from twotower_features.ingest.personal import PersonalColumns
from twotower_features.ingest.sources import grid
from twotower_features.ingest.sources.selection import ROW as ROW
from twotower_features.ingest.values.cells import as_written, to_labels

SET_ASIDE = "set-aside.csv"
FILE = "\0file"  # With `ROW`, where a row came from. No header has this name.

# In such a row, any cell may be in the wrong column.
_SHIFTED = (grid.OVERFLOW, grid.OPEN_QUOTE, grid.INSIDE_QUOTES, grid.ABOVE_HEADER)

MOST_LISTED = 100_000  # Rows of a table with one reason. All are counted.

IdTest = Callable[[pl.Series], pl.Series]


class Count(BaseModel, frozen=True):
    """How many rows of a table were set aside for a reason."""

    table: str
    reason: str
    rows: int
    fault: str | None = None  # As in `SetAside`. It is empty if the first case is not known.

    def __str__(self) -> str:
        count = f"{self.rows:,} {'row' if self.rows == 1 else 'rows'}"
        return f"{count} {self.reason}" + (f", such as {self.fault}" if self.fault else ".")


class Notes(BaseModel):
    """What a reading found, less the rows."""

    set_aside: list[Count] = []
    warnings: list[str] = []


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

    def notes(self) -> Notes:
        counts = (
            Count(table=each.table, reason=each.reason, rows=each.rows.height, fault=each.fault)
            for each in self.entries
        )
        return Notes(set_aside=summed(counts), warnings=list(dict.fromkeys(self.warnings)))

    def list_rows_of(self, entries: Iterable[SetAside]) -> None:
        """Add some rows, as far as there is room for their table and reason."""
        for entry in entries:
            alike = (e for e in self.entries if (e.table, e.reason) == (entry.table, entry.reason))
            if (room := MOST_LISTED - sum(each.rows.height for each in alike)) > 0:
                self.entries.append(replace(entry, rows=entry.rows.head(room)))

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

    def write(self, folder: Storage, kept: pl.Expr | None = None) -> None:
        """Write the CSV file of the rows set aside: their origin, the reason and the cells read.

        `kept` chooses the rows of the present file that stay in it.
        """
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
        if kept is not None and (content := folder.read_if_exists(SET_ASIDE)):
            # The file is the user's to edit.
            with suppress(pl.exceptions.PolarsError):
                earlier = pl.read_csv(content, infer_schema=False).filter(kept)
                parts.append(earlier.cast({"row": pl.UInt32}))
        rows = pl.concat(parts, how="diagonal")
        rows = rows.filter(pl.int_range(pl.len()).over("table", "reason") < MOST_LISTED)
        with folder.writing(SET_ASIDE, durable=False) as draft:
            spreadsheet_safe(rows).write_csv(draft)


def summed(counts: Iterable[Count]) -> list[Count]:
    """One count for the faults of each table and reason, and one for its other rows."""
    totals: dict[tuple[str, str, bool], Count] = {}
    for count in counts:
        if earlier := totals.get(key := (count.table, count.reason, count.fault is None)):
            update = {"rows": earlier.rows + count.rows, "fault": earlier.fault or count.fault}
            count = earlier.model_copy(update=update)
        totals[key] = count
    return [count for count in totals.values() if count.rows]


def settle(key: str, source: Source, counts: Iterable[Count], sound: int) -> list[str]:
    """Stop if too many of a table's rows were faulty or none is sound, or give the warnings."""
    own = sorted(summed(each for each in counts if each.table == key), key=lambda it: -it.rows)
    faults = [each for each in own if each.fault is not None]
    faulty, limit = sum(each.rows for each in faults), source.max_set_aside
    path, total = without_credentials(source.path), faulty + sound
    if faulty > limit * total:
        raise InputError(
            f"{faulty:,} of {total:,} rows in {path} cannot be used, more than the "
            f"{limit:.0%} that `{key}.max_set_aside` allows. " + " ".join(map(str, faults))
        )
    if not sound:
        raise InputError(f"{path} has no rows to use. {' '.join(map(str, own))}".strip())
    return [f"Set aside from {key}: {each}" for each in faults]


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
