"""Finding the row that names the columns, and the columns that a spec names."""

import re
import unicodedata
from collections.abc import Collection, Sequence
from functools import lru_cache
from statistics import median_high

from twotower_core.errors import InputError

ROWS_SEARCHED = 50


@lru_cache(maxsize=1 << 12)
def squashed(name: str) -> str:
    """What `Customer ID`, `customerId` and `customer_id` have in common."""
    return re.sub(r"[\W_]", "", unicodedata.normalize("NFKC", name).casefold())


def names_a_word_list(name: str) -> bool:
    """Whether a column has RecBole's name for cells whose words are a list."""
    return name.endswith(":token_seq")


def count_named(header: Sequence[str], wanted: Collection[str]) -> int:
    return len(set(map(squashed, header)) & set(map(squashed, wanted)))


def header_position(rows: Sequence[Sequence[str]], wanted: Collection[str]) -> int:
    """The first row with the most wanted names, or else the first full row of words."""
    width = median_high([sum(map(bool, row)) for row in rows if any(row)] or [0])

    def merit(position: int) -> tuple[int, int]:
        words = {cell for cell in rows[position] if squashed(cell)[:1].isalpha()}
        return count_named(rows[position], wanted), min(len(words), width)

    return max(range(len(rows)), key=merit)


def looks_like_data(row: Sequence[str], header: Sequence[str]) -> bool:
    """Whether a row above the header is as full as a row of the table, and so is not a title."""
    return sum(map(bool, row)) >= max(3, sum(map(bool, header)) - 1)


def check_given_header(header: Sequence[str], rows: Sequence[Sequence[str]], file: str) -> None:
    """Refuse a `header` that has more or fewer names than the first rows have cells."""
    width = median_high([len(row) for row in rows if any(row)] or [len(header)])
    if width < len(header) or any(any(row[len(header) :]) for row in rows[:1]):
        raise InputError(f"`header` has {len(header)} names, and {file} has {width} columns.")


def find_column(header: Sequence[str], name: str, file: str) -> int | None:
    """A column's position. Letter case and spacing matter only between look-alikes."""
    found = [at for at, each in enumerate(header) if each == name] or [
        at for at, each in enumerate(header) if squashed(each) == squashed(name) != ""
    ]
    if len(found) > 1:
        columns = " and ".join(str(at + 1) for at in found)
        raise InputError(f"{file}: columns {columns} could each be `{name}`. Rename all but one.")
    return found[0] if found else None
