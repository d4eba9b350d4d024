"""Quotes in delimited text. No line may vanish into a cell because of a stray or escaped one.

polars reads standard quoting. The few lines that have any other are rewritten here first.
"""

import csv
import re
from dataclasses import dataclass, field, replace

import polars as pl

from twotower_features.ingest.sources.grid import INSIDE_QUOTES, OPEN_QUOTE
from twotower_features.ingest.sources.limits import LONGEST_CELL
from twotower_features.ingest.values.cells import without

_WIDEST_PATTERN = 200  # Columns. Wider rows are mended one at a time.

csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_CELL))


class UnfinishedError(Exception):
    """The lines end inside a quoted cell."""


@dataclass(frozen=True)
class Record:
    cells: list[str]
    span: int = 1  # How many lines it takes.
    flaw: str | None = None
    doubt: str | None = None  # It completes a warning that starts with the file and the row.
    swallowed: dict[int, Record] = field(default_factory=dict)  # By offset from its first line.


@dataclass(frozen=True)
class Dialect:
    separator: str
    width: int

    @property
    def standard_line(self) -> str:
        """A pattern for a line whose quotes, if any, each enclose a whole cell."""
        return self._line("*")

    def unescaped(self, lines: pl.Series) -> pl.Series:
        """In standard quoting, the lines that are whole rows with `\\"` for a quote; else null."""
        mended = lines.str.replace_many(["\\\\", '\\"'], ["\\", '""'])
        if self.width > _WIDEST_PATTERN:
            return mended.clear(len(lines))
        is_row = mended.str.contains(f"^{self._line(f'{{{self.width - 1}}}')}$")
        return without(mended, ~(is_row & lines.str.contains('\\"', literal=True)))

    def _line(self, repeats: str) -> str:
        separator = f"\\x{ord(self.separator):02x}"
        cell = f'(?:"(?:[^"\\n]|"")*"|[^"\\n{separator}]*)'
        return f"{cell}(?:{separator}{cell}){repeats}"

    @property
    def blank_line(self) -> str:
        return f'[ \\t"\\x{ord(self.separator):02x}]*'

    def write(self, record: Record) -> str:
        return self.separator.join('"' + cell.replace('"', '""') + '"' for cell in record.cells)

    def read(self, lines: list[str], at: int, *, is_last: bool) -> Record:
        """The record that starts at a line. Unless `is_last`, more lines may be asked for."""
        doubtful = None
        for escape in (None, "\\"):  # Spark and MySQL put \ before a quote or a line break.
            try:
                record = read_record(lines, at, self.separator, escape)
            except UnfinishedError:
                if is_last:
                    continue
                raise
            if record:
                record = self._with_swallowed(record, lines, at)
                is_askew = len(record.cells) != self.width
                may_be_escaped = is_askew and not escape and re.search(r'\\("|$)', lines[at])
                if not (record.swallowed or may_be_escaped or any(record.cells[self.width :])):
                    return record
                doubtful = doubtful or record
        # Writers of tab-separated text often quote nothing, and its cells do not hold tabs.
        if doubtful and (doubtful.span == 1 or (doubtful.swallowed and self.separator != "\t")):
            return doubtful
        cells = self._literally(lines[at])
        if self._is_full(cells):
            return Record(
                cells, doubt="has a quote that does not enclose its cell. It is read as text"
            )
        return Record(cells, flaw=OPEN_QUOTE)

    def _is_full(self, cells: list[str]) -> bool:
        """Writers of tab-separated text may leave out an empty last cell."""
        return len(cells) in (self.width, max(self.width - (self.separator == "\t"), 2))

    def _literally(self, line: str) -> list[str]:
        """A line's cells, with any quote that does not enclose one as text."""
        return [re.sub(r'^\s*"(.*)"\s*$', r"\1", cell) for cell in line.split(self.separator)]

    def _with_swallowed(self, record: Record, lines: list[str], at: int) -> Record:
        """The record, with those of its further lines that look like rows of their own."""
        if record.span == 1 or (self.width < 3 and self.separator != "\t"):
            return record
        spanning = next(at for at, cell in enumerate(record.cells) if "\n" in cell)
        inside = sum(cell.count(self.separator) for cell in record.cells if "\n" in cell)
        if inside < max(self.width - 2, 1):
            return record
        gap = f"{self.separator} "
        is_padded = gap in lines[at].partition('"')[0]
        for offset in range(1, record.span):
            line = lines[at + offset]
            cells = self._literally(line)
            is_spaced = 2 * line.count(gap) > line.count(self.separator)
            is_prose = is_spaced and not is_padded and self.separator != "\t"
            is_alike = all(map(_alike, record.cells[:spanning], cells, strict=False))
            if self._is_full(cells) and is_alike and not is_prose:
                record.swallowed[offset] = Record(cells, flaw=INSIDE_QUOTES)
        if not record.swallowed and inside >= (record.span - 1) * (self.width - 1):
            doubt = (
                f"has a quoted cell that spans {record.span:,} lines. Check that they are no rows"
            )
            return replace(record, doubt=doubt)
        return record


def read_record(lines: list[str], at: int, separator: str, escape: str | None) -> Record | None:
    """The record that starts at a line, or None if its quotes are not sound."""
    following = (lines[each] + "\n" for each in range(at, len(lines)))
    reader = csv.reader(
        following, delimiter=separator, escapechar=escape, skipinitialspace=True, strict=True
    )
    try:
        return Record(next(reader), reader.line_num)
    except csv.Error as error:
        if "end of data" in str(error):
            raise UnfinishedError from None
        return None


def _alike(one: str, other: str) -> bool:
    """Whether two cells could be of one column, which a number and a word could not."""
    has_number = any(re.fullmatch(r"[\d\WTZ]*\d[\d\WTZ]*", cell) for cell in (one, other))
    return not (has_number and any(re.fullmatch(r"\D+", cell) for cell in (one, other)))
