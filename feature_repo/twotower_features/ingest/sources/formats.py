"""From the bytes of a file, or a frame in memory, to a grid of cells under a header."""

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from itertools import islice
from typing import Any

import charset_normalizer
import fastexcel
import polars as pl

from twotower_core.errors import InputError, suggestion
from twotower_core.spec.tables import Source
from twotower_features.ingest.sources.headers import ROWS_SEARCHED, count_named, header_position

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "cp1252"]
_SEPARATORS = ",;\t|"
_HEAD_BYTES = 1 << 18
_ROWS_AT_ONCE = 100_000


@dataclass(frozen=True)
class Grid:
    """The columns of `cells` are named by position. One past the header holds any overflow."""

    header: list[str]
    cells: pl.LazyFrame
    first_row: int = 1  # The number that a spreadsheet or an editor shows for it.
    typed: bool = True  # False for what people edit, which may have blank rows or totals.


def parse(
    content: bytes, name: str, source: Source, wanted: Collection[str], *, lenient: bool = False
) -> Grid:
    """`lenient` reads delimited text slowly, and copes with stray quotes such as `12" pizza`."""
    if content.startswith(b"PAR1"):
        return of_typed(pl.scan_parquet(content))
    if content.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        return _workbook(content, name, source.sheet, wanted)
    content = _utf8(content, name, source.encoding)
    if re.match(rb"\s*\{", content):
        return of_typed(pl.read_ndjson(content, infer_schema_length=None).lazy())
    if re.match(rb"\s*\[\s*\{", content):
        return of_typed(pl.read_json(content, infer_schema_length=None).lazy())
    return _delimited(content, name, wanted, lenient)


def of_frame(frame: Any) -> Grid:
    """From polars or pandas. A pandas index that has a name is a column too."""
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        return of_typed(frame.lazy())
    if not hasattr(frame, "reset_index"):
        raise InputError(f"A frame must be from pandas or polars, not a {type(frame).__name__}.")
    frame = frame.reset_index([name for name in frame.index.names if name and name not in frame])
    columns = [_from_pandas(column).alias(str(at)) for at, (_, column) in enumerate(frame.items())]
    return Grid([str(name) for name in frame.columns], pl.LazyFrame(columns))


def of_typed(frame: pl.LazyFrame) -> Grid:
    """Nested fields become columns such as `address.lat`."""
    while nested := [name for name, type_ in frame.collect_schema().items() if type_ == pl.Struct]:
        frame = frame.unnest(nested, separator=".")
    header = frame.collect_schema().names()
    return Grid(header, frame.select(pl.nth(at).alias(str(at)) for at in range(len(header))))


def _from_pandas(column: Any) -> pl.Series:
    try:
        return pl.Series(pl.from_pandas(column))
    except (TypeError, ValueError, OverflowError):  # Python objects of several types.
        return pl.Series(pl.from_pandas(column.astype("string")))


def _utf8(content: bytes, name: str, encoding: str | None) -> bytes:
    encodings = [encoding] if encoding else _ENCODINGS
    text = charset_normalizer.from_bytes(content, cp_isolation=encodings, threshold=1).best()
    if text is None:
        raise InputError(
            f"{name} is not text in {encoding or 'UTF-8, UTF-16 or Windows-1252'}, "
            "nor Parquet or xlsx. If it is text, name its `encoding` in the spec."
        )
    return content if text.encoding == "utf_8" and not text.bom else text.output()


def _delimited(content: bytes, name: str, wanted: Collection[str], lenient: bool) -> Grid:
    lines = [line.decode(errors="replace") for line in content[:_HEAD_BYTES].splitlines()]
    if not any(line.strip() for line in lines):
        return Grid([], pl.LazyFrame())
    splits = [_split(line) for line in lines[:ROWS_SEARCHED]]
    position = header_position([cells for _, cells in splits], wanted)
    separator, header = splits[position]
    schema = {str(at): pl.String for at in range(len(header) + 1)}
    padded = any(f'{separator} "' in line for line in lines)
    if lenient or padded or re.search(rb"\r[^\n]", content[:_HEAD_BYTES]):
        cells = _read_leniently(content, name, position + 1, separator, schema)
    else:
        cells = pl.scan_csv(
            content,
            has_header=False,
            separator=separator,
            skip_lines=position + 1,
            schema=schema,
            missing_columns="insert",
            extra_columns="ignore",
            truncate_ragged_lines=True,
            raise_if_empty=False,
        )
    return Grid(header, cells, first_row=position + 2, typed=False)


def _split(line: str) -> tuple[str, list[str]]:
    """The separator that gives a line the most cells, and those cells."""
    splits = {
        separator: next(csv.reader([line[:100_000]], delimiter=separator, skipinitialspace=True))
        for separator in _SEPARATORS
    }
    separator = max(splits, key=lambda each: len(splits[each]))
    return separator, [cell.strip() for cell in splits[separator]]


def _read_leniently(
    content: bytes, name: str, skip: int, separator: str, schema: dict[str, Any]
) -> pl.LazyFrame:
    lines = islice(io.TextIOWrapper(io.BytesIO(content), encoding="utf-8"), skip, None)
    rows = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    parts = [pl.Series(dtype=pl.List(pl.String))]
    try:
        while part := list(islice(rows, _ROWS_AT_ONCE)):
            parts.append(pl.Series(part, dtype=pl.List(pl.String)))
    except csv.Error as error:
        raise InputError(
            f"{name} has a quote that does not close its cell, at or above line "
            f'{skip + rows.line_num} ({error}). Write a quote inside a quoted cell as "".'
        ) from None
    cells = (pl.first().list.get(int(at), null_on_oob=True).alias(at) for at in schema)
    return pl.concat(parts).to_frame().lazy().select(cells)


def _workbook(content: bytes, name: str, sheet: str | None, wanted: Collection[str]) -> Grid:
    book = fastexcel.read_excel(content)
    if sheet and sheet not in book.sheet_names:
        raise InputError(f"{name} has no sheet `{sheet}`.{suggestion(sheet, book.sheet_names)}")
    grids = {each: _sheet(book, each, wanted) for each in ([sheet] if sheet else book.sheet_names)}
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


def _sheet(book: fastexcel.ExcelReader, sheet: str, wanted: Collection[str]) -> Grid:
    cells = book.load_sheet(sheet, header_row=None, skip_rows=0, dtypes="string").to_polars()
    if cells.is_empty():
        return Grid([], pl.LazyFrame())
    rows = [[(cell or "").strip() for cell in row] for row in cells.head(ROWS_SEARCHED).rows()]
    position = header_position(rows, wanted)
    below = of_typed(cells.slice(position + 1).lazy()).cells
    return Grid(rows[position], below, first_row=position + 2, typed=False)
