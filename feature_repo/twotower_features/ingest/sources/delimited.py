"""CSV, TSV and their kin. Every line becomes a row, part of a row, or is blank or a title."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np
import polars as pl

from twotower_core.normalization import PADDING
from twotower_features.ingest.sources.grid import ABOVE_HEADER, FLAWS, Grid
from twotower_features.ingest.sources.headers import (
    ROWS_SEARCHED,
    check_given_header,
    count_named,
    header_position,
    looks_like_data,
)
from twotower_features.ingest.sources.limits import LONGEST_CELL, MOST_COLUMNS, check_columns
from twotower_features.ingest.sources.quoting import Dialect, Record, UnfinishedError, read_record
from twotower_features.ingest.sources.text import lines_of
from twotower_features.ingest.values.cells import without

_SEPARATORS = ",;\t|\x01"
_HEADER_LINES = 8  # A spreadsheet's column names may hold line breaks.
_HEADER_CHARACTERS = 50 * MOST_COLUMNS


@dataclass(frozen=True)
class _Rows:
    """Some rows in standard quoting, one to a record, and no blank ones."""

    text: bytes
    numbers: pl.Series
    next_number: int
    flaws: pl.Series | None = None
    doubts: tuple[str, ...] = ()
    is_tidy: bool = False
    rest: str = ""  # The start of a record that goes on in the next block.


def delimited_grids(
    blocks: Iterator[str], name: str, wanted: Collection[str], given_header: Sequence[str]
) -> Iterator[Grid]:
    """The first grid has no rows below the header, so that a caller can pass over the file."""
    first = next((block for block in blocks if not block.isspace()), "")
    if not first:
        return
    filled = first.lstrip("\n")
    top = 1 + len(first) - len(filled)  # The number of the first line that is not empty.
    *lines, below = filled.split("\n", ROWS_SEARCHED + _HEADER_LINES)
    starts = range(min(len(lines), ROWS_SEARCHED))
    if given_header:
        fits = {
            each: [line.count(each) + 1 for line in lines].count(len(given_header))
            for each in _SEPARATORS
        }
        separator = (
            max(fits, key=fits.__getitem__) if any(fits.values()) else _widest(lines, 0, name)[0]
        )
        records = [_widest(lines, at, name, separator) for at in starts]
        header, position, skipped = list(given_header), -1, 0
        check_given_header(header, [record.cells for _, record in records], name)
    else:
        records = [_widest(lines, 0, name)]
        if count_named(records[0][1].cells, wanted) < len(wanted):
            records += [_widest(lines, at, name) for at in starts[1:]]
        position = header_position([record.cells for _, record in records], wanted)
        separator, widest = records[position]
        header, skipped = widest.cells, position + widest.span
    dialect = Dialect(separator, len(header))

    above = [at for at in range(position) if looks_like_data(records[at][1].cells, header)]
    text = "".join(dialect.write(records[at][1]) + "\n" for at in above)
    numbers = pl.Series(above, dtype=pl.UInt32) + top
    flaws = pl.repeat(ABOVE_HEADER, len(above), dtype=FLAWS, eager=True)
    rows = _Rows(text.encode(), numbers, top + position + 1, flaws)
    yield _grid(rows, header, dialect, name, is_last=False)

    body = chain(["\n".join([*lines[skipped:], below])], blocks)
    for block, following in pairwise(chain(body, [None])):
        assert block is not None
        rows = _standardized(rows.rest + block, dialect, rows.next_number, following is None)
        yield _grid(rows, header, dialect, name, is_last=following is None)


def _widest(lines: list[str], at: int, name: str, among: str = _SEPARATORS) -> tuple[str, Record]:
    """The separator that gives the record at a line the most cells, and that record."""
    check_columns(max(map(lines[at].count, _SEPARATORS)) * ('"' not in lines[at]), name)
    window = [line[:_HEADER_CHARACTERS] for line in lines[at : at + _HEADER_LINES]]

    def record(separator: str) -> Record:
        with suppress(UnfinishedError):
            if found := read_record(window, 0, separator, None):
                return found
        return Record(next(csv.reader(window[:1], delimiter=separator, skipinitialspace=True)))

    records = {separator: record(separator) for separator in among}
    separator = max(records, key=lambda each: len(records[each].cells))
    check_columns(len(records[separator].cells), name)
    cells = [cell.strip() for cell in records[separator].cells]
    return separator, Record(cells, records[separator].span)


def _standardized(text: str, dialect: Dialect, number: int, is_last: bool) -> _Rows:
    """The rows of some whole lines, of which the first has a given number."""
    if rows := _as_they_are(text, dialect, number):
        return rows
    lines = pl.Series([text]).str.split("\n")[0].head(-1)
    is_blank = lines.str.contains(f"^{dialect.blank_line}$").to_numpy()
    is_odd = ~lines.str.contains(f"^{dialect.standard_line}$") | lines.str.ends_with("\\")
    if '\\"' in text:
        mended = dialect.unescaped(without(lines, ~is_odd))
        lines, is_odd = mended.fill_null(lines), is_odd & mended.is_null()
    odd = is_odd.arg_true().to_list()
    listed = lines_of(text) if odd else []
    records: dict[int, Record] = {}
    starts_row, end, rest = np.ones(len(lines), bool), 0, ""
    for at in odd:
        if at < end:
            continue
        try:
            record = dialect.read(listed, at, is_last=is_last)
        except UnfinishedError:
            starts_row[at:], rest = False, "".join(line + "\n" for line in listed[at:])
            break
        records |= {at + offset: each for offset, each in {0: record, **record.swallowed}.items()}
        end = at + record.span
        starts_row[at + 1 : end] = [offset in record.swallowed for offset in range(1, record.span)]

    numbers, kept = number - 1 + starts_row.cumsum(), starts_row & ~is_blank
    flaws = pl.repeat(None, len(lines), dtype=FLAWS, eager=True)
    if records:
        kept[list(records)] = [any(each.cells) for each in records.values()]
        lines = lines.scatter(list(records), [dialect.write(each) for each in records.values()])
        flaws = flaws.scatter(list(records), [each.flaw for each in records.values()])
    return _Rows(
        lines.filter(kept).str.join("\n")[0].encode(),
        pl.Series(numbers[kept], dtype=pl.UInt32),
        number + int(starts_row.sum()),
        flaws.filter(kept),
        tuple(f"row {numbers[at]} {each.doubt}" for at, each in records.items() if each.doubt),
        rest=rest,
    )


def _as_they_are(text: str, dialect: Dialect, number: int) -> _Rows | None:
    """The rows of some lines, if each line is a row in standard quoting."""
    has_quotes = '"' in text
    if "\\" in text and "\\\n" in text:
        return None
    if has_quotes and not pl.Series([text]).str.contains(f"^(?:{dialect.standard_line}\n)*$")[0]:
        return None
    data = text.encode()
    codes = np.frombuffer(data, np.uint8)
    ends = np.flatnonzero(codes == ord("\n"))
    edges = np.zeros(256, bool)
    edges[list(f' \t\n"{dialect.separator}'.encode())] = True
    if edges[codes[np.append(0, ends + 1)[:-1]]].any():
        blank = f"{dialect.blank_line}\n"
        if re.match(blank, text) or pl.Series([text]).str.contains(f"\n{blank}")[0]:
            return None

    spaces = np.flatnonzero(codes == ord(" ")) if " " in text else ends[:0]
    is_tidy = not (
        any(each in text for each in set(PADDING) - {" ", "\n", dialect.separator})
        or (edges[codes[spaces - 1]] | edges[codes[spaces + 1]]).any()
        or (has_quotes and '""' in text)
        or np.diff(ends, prepend=0).max(initial=0) > LONGEST_CELL
    )
    numbers = pl.int_range(number, number + len(ends), dtype=pl.UInt32, eager=True)
    return _Rows(data, numbers, number + len(ends), is_tidy=is_tidy)


def _grid(rows: _Rows, header: list[str], dialect: Dialect, name: str, *, is_last: bool) -> Grid:
    cells = pl.scan_csv(
        rows.text,
        has_header=False,
        separator=dialect.separator,
        schema={str(at): pl.String for at in range(len(header) + 1)},
        missing_columns="insert",
        extra_columns="ignore",
        truncate_ragged_lines=True,
        raise_if_empty=False,
    )
    warnings = tuple(f"{name} {doubt}." for doubt in rows.doubts[:1])
    return Grid(header, cells, rows.numbers, rows.flaws, "text", is_last, warnings, rows.is_tidy)
