"""Quotes in delimited text. No line may vanish into a cell because of a stray or escaped one.

polars reads standard quoting. The few lines that have any other are rewritten here first.
"""

import csv
import re
from dataclasses import dataclass, field

from twotower_features.ingest.sources.grid import INSIDE_QUOTES, OPEN_QUOTE
from twotower_features.ingest.sources.limits import LONGEST_CELL

csv.field_size_limit(max(csv.field_size_limit(), 2 * LONGEST_CELL))


class UnfinishedError(Exception):
    """The lines end inside a quoted cell."""


@dataclass(frozen=True)
class Record:
    cells: list[str]
    span: int = 1  # How many lines it takes.
    flaw: str | None = None
    has_stray_quote: bool = False
    swallowed: dict[int, "Record"] = field(default_factory=dict)  # By offset from its first line.


@dataclass(frozen=True)
class Dialect:
    separator: str
    width: int

    @property
    def standard_line(self) -> str:
        """A pattern for a line whose quotes, if any, each enclose a whole cell."""
        separator = f"\\x{ord(self.separator):02x}"
        cell = f'(?:"(?:[^"\\n]|"")*"|[^"\\n{separator}]*)'
        return f"{cell}(?:{separator}{cell})*"

    @property
    def blank_line(self) -> str:
        return f'[ \\t"\\x{ord(self.separator):02x}]*'

    def write(self, record: Record) -> str:
        return self.separator.join('"' + cell.replace('"', '""') + '"' for cell in record.cells)

    def read(self, lines: list[str], at: int, *, is_last: bool) -> Record:
        """The record that starts at a line. Unless `is_last`, more lines may be asked for."""
        doubtful = None
        for escape in (None, "\\"):  # Spark and MySQL write a quote inside a cell as \".
            try:
                record = read_record(lines, at, self.separator, escape)
            except UnfinishedError:
                if is_last:
                    continue
                raise
            if record:
                record = self._with_swallowed(record, lines, at)
                if not (record.swallowed or any(record.cells[self.width :])):
                    return record
                doubtful = doubtful or record
        # Writers of tab-separated text often quote nothing, and its cells do not hold tabs.
        if doubtful and (doubtful.span == 1 or (doubtful.swallowed and self.separator != "\t")):
            return doubtful
        cells = self._literally(lines[at])
        if len(cells) == self.width:
            return Record(cells, has_stray_quote=True)
        return Record(cells, flaw=OPEN_QUOTE)

    def _literally(self, line: str) -> list[str]:
        """A line's cells, with any quote that does not enclose one as text."""
        return [re.sub(r'^\s*"(.*)"\s*$', r"\1", cell) for cell in line.split(self.separator)]

    def _with_swallowed(self, record: Record, lines: list[str], at: int) -> Record:
        """The record, with those of its further lines that look like rows of their own."""
        if record.span == 1 or (self.width < 3 and self.separator != "\t"):
            return record
        leading = record.cells[: next(at for at, cell in enumerate(record.cells) if "\n" in cell)]
        gap = f"{self.separator} "
        is_padded = gap in lines[at].partition('"')[0]
        for offset in range(1, record.span):
            line = lines[at + offset]
            cells = self._literally(line)
            is_spaced = 2 * line.count(gap) > line.count(self.separator)
            is_prose = is_spaced and not is_padded and self.separator != "\t"
            if len(cells) == self.width and not is_prose and all(map(_alike, leading, cells)):
                record.swallowed[offset] = Record(cells, flaw=INSIDE_QUOTES)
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
    """Whether two cells could be of one column: both are numbers or dates, or neither is."""
    is_numeric = (bool(re.fullmatch(r"[\d\WTZ]+", cell)) for cell in (one, other) if cell)
    return len(set(is_numeric)) < 2
