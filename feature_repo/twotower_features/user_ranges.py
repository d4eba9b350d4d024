"""Users by their place in the order of ids. Files that are in that order skip the others."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import polars as pl


@dataclass(frozen=True, eq=False)
class UserRange:
    low: str | None = None  # Inclusive. None sets no limit.
    high: str | None = None  # Exclusive.
    only: pl.Series | None = None  # If set, just these of the users in the range.

    @classmethod
    def of(cls, ids: pl.Series) -> Self:
        """Just these users."""
        if ids.is_empty():
            return cls("", "", ids)
        return cls(str(ids.min()), f"{ids.max()!s}\0", ids)

    @property
    def is_everyone(self) -> bool:
        return self.low is None and self.high is None and self.only is None

    def holds(self, column: str = "user") -> pl.Expr:
        """Whether each id of a column is in the range."""
        tests, user = [pl.lit(True)], pl.col(column)
        if self.low is not None:
            tests.append(user >= self.low)
        if self.high is not None:
            tests.append(user < self.high)
        if self.only is not None:
            tests.append(user.is_in(self.only.implode()))
        return pl.all_horizontal(tests)

    def overlaps(self, other: UserRange) -> bool:
        highs = [high for high in (self.high, other.high) if high is not None]
        return not highs or max(self.low or "", other.low or "") < min(highs)

    def cut(self, marks: pl.Series, pieces: int) -> list[UserRange]:
        """At most so many ranges, each with a like share of some ids from this one.

        A limit is the shortest text that parts two ids, so that it tells little of either.
        """
        marks, limits = marks.sort(), set()
        for piece in range(1, pieces if len(marks) else 0):
            above = marks[len(marks) * piece // pieces]
            if at := marks.search_sorted(above, "left"):
                starts = (above[:length] for length in range(1, len(above) + 1))
                limits.add(next(start for start in starts if start > marks[at - 1]))
        return [UserRange(*ends) for ends in pairwise([self.low, *sorted(limits), self.high])]


EVERYONE = UserRange()
