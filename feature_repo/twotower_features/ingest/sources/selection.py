"""From a grid to the columns that were asked for, under those names and trimmed."""

from collections.abc import Collection, Mapping, Sequence

import polars as pl

from twotower_core.errors import InputError
from twotower_features.ingest.sources.grid import FLAWS, NOT_DATA, OVERFLOW, Grid
from twotower_features.ingest.sources.headers import find_column, squashed
from twotower_features.ingest.sources.limits import LONGEST_CELL
from twotower_features.ingest.values.cells import (
    as_written,
    categories_of,
    trimmed,
    trimmed_categories,
)
from twotower_features.ingest.values.nested import fields_of, parsed
from twotower_features.ingest.values.side_by_side import side_by_side

# Columns of our own. No header has these names.
ROW = "\0row"  # The number that a spreadsheet or an editor shows for the row.
FLAW = "\0flaw"  # Why the row cannot be used as it stands, or null.

_FOOTER = r"(?i)^((grand )?totals?:?|```)$"


def select(
    grid: Grid,
    name: str,
    wanted: Collection[str],
    missing: tuple[str, ...],
    partitions: Mapping[str, str | None],
    categories: Mapping[str, pl.Categorical],
) -> pl.DataFrame:
    """Those of the wanted columns that a grid has, with `ROW` and `FLAW`.

    The text of those among the `categories` has their type.
    """
    found = {column: _locate(grid.header, column, name) for column in wanted}
    places = {column: place for column, place in found.items() if place}
    is_sheet = grid.form in ("text", "workbook")
    positions = {at for at, _ in places.values()} or {"0"}
    schema = grid.cells.collect_schema()
    if is_sheet:
        positions |= {"0", str(len(grid.header))} & set(schema)
    plain = {at for column, (at, path) in places.items() if path or column not in categories}
    few = {
        at: categories[column]
        for column, (at, _) in places.items()
        if at not in plain and schema[at] == pl.String
    }
    read = (
        grid.cells.select(sorted(positions))
        .with_columns(pl.col(at).cast(dtype) for at, dtype in few.items())
        .collect()
    )
    rows = grid.rows
    if isinstance(rows, int):
        rows = pl.int_range(rows, rows + read.height, dtype=pl.UInt32, eager=True)
    assert len(rows) == read.height, (
        f"{name} has {len(rows)} rows here, and {read.height} were read"
    )

    def trim(cells: pl.Series) -> pl.Series:
        return (trimmed_categories if cells.name in few else trimmed)(cells, missing)

    if missing or not grid.is_tidy:
        read = pl.DataFrame(side_by_side(trim, read, read.height))
    columns = {column: _field(read[at], path) for column, (at, path) in places.items()}
    from_path = {squashed(key): value for key, value in partitions.items()}
    for column in wanted:
        if column not in columns and squashed(column) in from_path:
            value = trimmed(pl.Series([from_path[squashed(column)]], dtype=pl.String), missing)
            columns[column] = value.new_from_index(0, read.height)
    selected = {column: cells for column, cells in columns.items() if cells is not None}
    if not grid.is_tidy:
        _refuse_long_cells(selected, rows, name)
    flaws = _flaws(read, grid) if is_sheet else pl.Series(dtype=FLAWS).clear(read.height)
    return pl.DataFrame(selected | {ROW: rows, FLAW: flaws})


def _locate(header: Sequence[str], column: str, name: str) -> tuple[str, str] | None:
    """The position of a column, or of one whose cells may spell it out, and the path from there."""
    for end in (len(column), *(at for at in reversed(range(len(column))) if column[at] == ".")):
        if (at := find_column(header, column[:end], name)) is not None:
            return str(at), column[end:]
    return None


def _field(cells: pl.Series, path: str) -> pl.Series | None:
    """A field of the records that some text spells out, or None if they have none such."""
    if not path:
        return cells
    if not isinstance(cells.dtype, pl.String | pl.Map):
        return None
    records = parsed(as_written(cells)).alias("").to_frame()
    fields = fields_of(records.schema)
    if (at := find_column(list(fields), path, cells.name)) is None:
        return None
    return trimmed(records.select(list(fields.values())[at]).to_series())


def _refuse_long_cells(columns: Mapping[str, pl.Series], rows: pl.Series, name: str) -> None:
    for column, cells in columns.items():
        text = categories_of(cells) if isinstance(cells.dtype, pl.Categorical) else cells
        if text.dtype != pl.String or not (text.str.len_bytes() > LONGEST_CELL).any():
            continue
        if (long := cells.cast(pl.String).str.len_bytes() > LONGEST_CELL).any():
            raise InputError(
                f"{name} row {rows.filter(long)[0]}: `{column}` is longer than "
                f"{LONGEST_CELL:,} bytes, the limit for a cell."
            )


def _flaws(read: pl.DataFrame, grid: Grid) -> pl.Series:
    """A sheet's own flaws, its rows that overflow, its totals and the repeats of its header."""
    titles = {at: grid.header[int(at)] for at in read.columns if int(at) < len(grid.header)}
    not_data = pl.all_horizontal(pl.col(at).eq_missing(name or None) for at, name in titles.items())
    if grid.is_last and read["0"].tail(1).cast(pl.String).str.contains(_FOOTER).any():
        not_data |= pl.int_range(pl.len()) == read.height - 1
    flaw = pl.when(not_data).then(pl.lit(NOT_DATA, FLAWS))
    if (beyond := str(len(grid.header))) in read:
        flaw = flaw.when(pl.col(beyond).is_not_null()).then(pl.lit(OVERFLOW, FLAWS))  # type: ignore[assignment]
    flaws = read.select(flaw).to_series()
    return flaws if grid.flaws is None else grid.flaws.fill_null(flaws)
