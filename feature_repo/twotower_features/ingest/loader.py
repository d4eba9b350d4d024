"""Stacking the files of a source into one table of the columns that were asked for."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import fastexcel
import polars as pl

from twotower_core.errors import InputError, suggestion
from twotower_core.spec.tables import Source
from twotower_features.ingest.personal import PersonalColumns, without_cells
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE, OVERFLOW, ROW, Rejects
from twotower_features.ingest.sources.files import File, find_files
from twotower_features.ingest.sources.formats import Grid, of_frame, parse
from twotower_features.ingest.sources.headers import find_column, squashed
from twotower_features.ingest.values import cells

_OVERFLOWS, _NOT_DATA = "\0overflows", "\0not data"
_OURS = {ROW, _OVERFLOWS, _NOT_DATA}
_FOOTER = r"(?i)^((grand )?totals?:?|```)$"
_COLUMNS_SHOWN = 30


class MissingColumnError(InputError):
    """A table lacks the column that a key of the spec, such as `events.location.lat`, names."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


@dataclass(frozen=True)
class _Part:
    name: str
    header: list[str]
    rows: pl.DataFrame


@dataclass(frozen=True)
class Loader:
    folder: Path
    zone: str = "UTC"
    frames: Mapping[str, Any] = field(default_factory=dict)  # These stand in for files, by path.
    personal: Mapping[str, PersonalColumns] = field(default_factory=dict)  # By table.
    rejects: Rejects = field(default_factory=Rejects)
    joined: dict[tuple[str, str], str] = field(default_factory=dict)  # Paths, by table and column.

    def load(
        self, key: str, source: Source, wanted: Collection[str], *, everything: bool = False
    ) -> RawTable:
        """Those of the wanted columns that the files have, or `everything` under its own name."""
        if source.path in self.frames:
            grid = of_frame(self.frames[source.path])
            parts = [_select(source.path, grid, source, grid.header if everything else wanted)]
        else:
            files = find_files(source.path, self.folder)
            parts = [_read(file, source, wanted, everything) for file in files]
        parts = [part for part in parts if part.rows.height] or [p for p in parts if p.header][:1]
        if not parts:
            raise InputError(f"{source.path} is empty.")
        rows = _stack(parts)
        raw = rows.drop(_OVERFLOWS, _NOT_DATA)
        header, personal = tuple(parts[0].header), self.personal.get(key, PersonalColumns())
        table = RawTable(key, source, self.zone, self.rejects, header, raw, personal)
        table.record(rows[_NOT_DATA], "with totals or a repeated header")
        overflows = rows[_OVERFLOWS] & ~rows[_NOT_DATA]
        advice = "Put quotes around cells that hold the separator."
        table = table.reject(overflows, OVERFLOW, advice=advice)
        return table.keep(~rows[_NOT_DATA].filter(~overflows))


def read_table(
    path: str | Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    *,
    zone: str = "UTC",
    user: str = "user_id",
) -> RawTable:
    """Any table of a user's in which every row must be sound, such as a batch of requests."""
    source = Source(path=str(path), max_set_aside=0)
    personal = PersonalColumns(frozenset([user, "user_id"]), frozenset(["query"]), True)
    table = Loader(Path.cwd(), zone, personal={"file": personal}).load(
        "file", source, [*required, *optional]
    )
    require(dict.fromkeys(required, ""), table)
    return table.settle()


def require(columns: Mapping[str, str], table: RawTable, *joined: RawTable) -> None:
    """`columns` maps each name to the spec key that asks for it."""
    for column, key in columns.items():
        if column not in table:
            paths = " or ".join(each.path for each in (table, *joined))
            header = [name for each in (table, *joined) for name in each.header]
            unnamed = any(
                each.personal.rows_are_personal and not each.columns for each in (table, *joined)
            )
            hint = _hint(column, header, quotable=not unnamed)
            asked = f", which `{key}` names" if key else ""
            raise MissingColumnError(f"There is no column `{column}` in {paths}{asked}.{hint}", key)


def _hint(column: str, header: Sequence[str], *, quotable: bool) -> str:
    """The columns there are. A first row with none that is wanted may be a user's, not a header."""
    if not quotable:
        return " Its first row has none of the names asked for. Does it have a header?"
    names = ", ".join(f"`{name[:40]}`" for name in header[:_COLUMNS_SHOWN] if name.isprintable())
    more = " and more" if len(header) > _COLUMNS_SHOWN else ""
    return f"{suggestion(column, header)} The columns are {names}{more}."


def _read(file: File, source: Source, wanted: Collection[str], everything: bool) -> _Part:
    def attempt(lenient: bool) -> _Part:
        grid = parse(content, file.name, source, wanted, lenient=lenient)
        names = [name for name in grid.header if name] if everything else wanted
        part = _select(file.name, grid, source, names)
        partitions = {squashed(name): value for name, value in file.partitions.items()}
        from_path = {
            name: pl.lit(partitions[squashed(name)])
            for name in names
            if name not in part.rows and squashed(name) in partitions
        }
        return replace(part, rows=part.rows.with_columns(**from_path))

    content = file.read()
    try:
        try:
            return attempt(lenient=False)
        except pl.exceptions.ComputeError:
            return attempt(lenient=True)
    except (pl.exceptions.PolarsError, fastexcel.FastExcelError, OSError) as error:
        problem = without_cells(error)
        raise InputError(f"{file.name} is damaged or is not a table: {problem}") from None


def _select(name: str, grid: Grid, source: Source, wanted: Collection[str]) -> _Part:
    if not grid.header:
        return _Part(name, [], pl.DataFrame())
    found = {column: find_column(grid.header, column, name) for column in wanted}
    positions = {column: str(at) for column, at in found.items() if at is not None}
    overflow = str(len(grid.header))
    extras = set() if grid.typed else {"0", overflow} & set(grid.cells.collect_schema())
    read = grid.cells.select(sorted({*positions.values(), *extras} or {"0"})).collect()
    for at, column in enumerate(read.columns):  # One at a time, to hold no second copy of all.
        read.replace_column(at, cells.trimmed(read[column], source.missing))
    rows = read.select(
        *(pl.col(at).alias(column) for column, at in positions.items()),
        pl.int_range(grid.first_row, grid.first_row + read.height, dtype=pl.UInt32).alias(ROW),
        (pl.col(overflow).is_not_null() if overflow in read else pl.lit(False)).alias(_OVERFLOWS),
        pl.lit(False).alias(_NOT_DATA),
    )
    return _Part(name, grid.header, rows if grid.typed else _tidy(rows, read, grid))


def _tidy(rows: pl.DataFrame, read: pl.DataFrame, grid: Grid) -> pl.DataFrame:
    """Drop the empty rows of a sheet, and mark its totals and repeats of its header."""
    titles = {at: grid.header[int(at)] for at in read.columns if int(at) < len(grid.header)}
    blank, not_data = read.select(
        blank=pl.all_horizontal(pl.all().is_null()),
        header=pl.all_horizontal(
            pl.col(at).eq_missing(name or None) for at, name in titles.items()
        ),
    )
    if blank.any():  # They are blank in the columns that were read, so look at the others.
        has_text = pl.any_horizontal(pl.exclude("at").str.strip_chars() != "")
        suspects = pl.col("at").is_in(blank.arg_true().implode())
        filled = grid.cells.with_row_index("at").filter(suspects, has_text).select("at")
        blank = blank.scatter(filled.collect().to_series(), False)
    if not blank.all():
        last = (~blank).arg_true()[-1]
        if read["0"].slice(last, 1).str.contains(_FOOTER).any():
            not_data = not_data.scatter(last, True)
    rows = rows.with_columns(not_data.alias(_NOT_DATA))
    return rows.filter(~blank) if blank.any() else rows


def _stack(parts: Sequence[_Part]) -> pl.DataFrame:
    """Columns whose type differs between files become text."""
    types: dict[str, set[pl.DataType]] = {}
    for part in parts:
        for column, dtype in part.rows.schema.items():
            types.setdefault(column, set()).add(dtype)
    names = pl.Enum([part.name for part in parts])
    frames = []
    for part in parts:
        if lacking := [column for column in types if column not in part.rows]:
            raise InputError(
                f"{part.name} has no column `{lacking[0]}`, though other files have."
                + _hint(lacking[0], part.header, quotable=bool(set(part.rows.columns) - _OURS))
            )
        columns = (
            cells.as_written(part.rows[column]) if len(dtypes) > 1 else part.rows[column]
            for column, dtypes in types.items()
        )
        frames.append(pl.DataFrame(columns).with_columns(pl.lit(part.name, names).alias(FILE)))
    return pl.concat(frames)
