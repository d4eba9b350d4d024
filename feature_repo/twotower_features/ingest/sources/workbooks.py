"""Spreadsheets: the sheet that has the wanted columns, below any title."""

from collections.abc import Collection
from pathlib import Path

import fastexcel
import polars as pl

from twotower_core.errors import InputError, suggestion
from twotower_core.normalization import EXACT_FLOATS
from twotower_core.spec.tables import Source
from twotower_features.ingest.sources.grid import ABOVE_HEADER, FLAWS, Grid
from twotower_features.ingest.sources.headers import (
    ROWS_SEARCHED,
    check_given_header,
    count_named,
    header_position,
    looks_like_data,
)


def workbook_grid(path: Path, name: str, source: Source, wanted: Collection[str]) -> Grid:
    book, sheet = fastexcel.read_excel(path.read_bytes()), source.sheet
    if sheet and sheet not in book.sheet_names:
        raise InputError(f"{name} has no sheet `{sheet}`.{suggestion(sheet, book.sheet_names)}")
    grids = {
        each: _sheet(book, each, name, source, wanted)
        for each in ([sheet] if sheet else book.sheet_names)
    }
    best = max(
        grids.values(), key=lambda grid: (count_named(grid.header, wanted), any(grid.header))
    )
    alike = [each for each, grid in grids.items() if set(grid.header) == set(best.header)]
    if len(alike) > 1 and best.header:
        raise InputError(
            f"{name} has the same columns on the sheets {', '.join(alike)}. "
            "Choose one with `sheet`, or save each as a file of its own."
        )
    return best


def _with_floats_shown(text: pl.Series) -> pl.Series:
    """Long numbers in scientific notation if all are floats, which an id is then refused as."""
    long = text.filter(text.str.contains("^[0-9]{16,30}$")).unique()
    rounded = {each: f"{float(each):.16E}" for each in long if int(each) >= EXACT_FLOATS}
    are_floats = rounded and all(int(each) == float(each) for each in rounded)
    return text.replace(rounded) if are_floats else text


def _sheet(
    book: fastexcel.ExcelReader, sheet: str, name: str, source: Source, wanted: Collection[str]
) -> Grid:
    cells = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="string").to_polars()
    if cells.is_empty():
        return Grid([], pl.LazyFrame(), 1, form="workbook")
    cells.columns = [str(at) for at in range(cells.width)]
    cells = pl.DataFrame(map(_with_floats_shown, cells))
    rows = [[(cell or "").strip() for cell in row] for row in cells.head(ROWS_SEARCHED).rows()]
    if source.header:
        check_given_header(source.header, rows, name)
    position = -1 if source.header else header_position(rows, wanted)
    header = list(source.header) or rows[position]
    above = [at for at in range(position) if looks_like_data(rows[at], header)]
    at = pl.int_range(cells.height, dtype=pl.UInt32, eager=True)
    is_filled = cells.select(pl.any_horizontal(pl.all().str.strip_chars() != "")).to_series()
    kept = is_filled.fill_null(False) & ((at.cast(pl.Int64) > position) | at.is_in(above))
    flaws = pl.repeat(None, cells.height, dtype=FLAWS, eager=True).scatter(above, ABOVE_HEADER)
    return Grid(
        header, cells.filter(kept).lazy(), at.filter(kept) + 1, flaws.filter(kept), "workbook"
    )
