"""Groups: which items are on which shelf."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.ragged import offsets_of

NO_GROUP = -1


@dataclass(frozen=True)
class Shelves:
    code_of: dict[str, int]
    offsets: Ints
    rows: Ints  # Ragged: each group's catalogue rows, in ascending order.

    @classmethod
    def of(cls, groups: pl.Series) -> Self:
        members = groups.to_frame("group").with_row_index("row").explode("group").drop_nulls()
        members = members.unique().sort("group", "row")
        sizes = members.group_by("group", maintain_order=True).len()
        return cls(
            {name: code for code, name in enumerate(sizes["group"])},
            offsets_of(sizes["len"].cast(pl.Int64).to_numpy()),
            members["row"].cast(pl.Int64).to_numpy(),
        )

    def codes(self, names: pl.Series) -> Ints:
        """Each name's code; `NO_GROUP` for nulls and for groups that hold no item."""
        if not self.code_of:
            return np.full(len(names), NO_GROUP)
        return names.replace_strict(self.code_of, default=NO_GROUP).to_numpy()

    def shelf(self, group: int) -> Ints:
        return self.rows[self.offsets[group] : self.offsets[group + 1]]

    def holds(self, groups: Ints, rows: Ints) -> Bools:
        """`[groups, rows]`. `NO_GROUP` holds everything."""
        distinct, position = np.unique(groups, return_inverse=True)
        holds = np.ones((len(distinct), len(rows)), bool)
        for at, group in enumerate(distinct.tolist()):
            if group != NO_GROUP:
                shelf = self.shelf(group)
                if 20 * len(rows) < len(shelf):  # A table would cost a pass over the whole shelf.
                    holds[at] = shelf.take(shelf.searchsorted(rows), mode="clip") == rows
                else:
                    holds[at] = np.isin(rows, shelf, kind="table")
        return holds[position]
