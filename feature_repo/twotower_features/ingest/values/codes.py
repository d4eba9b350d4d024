"""Columns whose values repeat, as codes: a value is then cleaned, checked and sorted only once."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl
from numpy.typing import NDArray

from twotower_features.ingest.values.cells import as_written, categories_of, without

_AT_ONCE = 1 << 17  # Rows. Fresh memory costs more than the work, and so few reuse theirs.


@dataclass(frozen=True)
class Coded:
    codes: pl.Series  # Each row's position in `values`, or null.
    values: pl.Series  # Distinct and in order, so the codes sort as the values would.

    @classmethod
    def of(cls, column: pl.Series, convert: Callable[[pl.Series], pl.Series]) -> Self:
        """A column after a conversion that depends on each cell alone."""
        split = _categories if isinstance(column.dtype, pl.Categorical) else _factorized
        codes, cells = split(as_written(column) if column.dtype == pl.Object else column)
        values = convert(cells)
        in_order = values.drop_nulls().sort()
        in_order = in_order.filter(in_order.ne_missing(in_order.shift()))
        # Each value's rank is that of its twin among the sorted ones. Ranking text takes longer.
        twins, _ = _factorized(pl.concat([in_order, values]))
        ranks = np.full(len(twins), len(in_order), np.min_scalar_type(len(in_order)))
        ranks[twins[: len(in_order)]] = np.arange(len(in_order))
        ranked = pl.Series(ranks[twins[len(in_order) :]].take(codes))
        return cls(without(ranked, ranked == len(in_order)), in_order)


def stable_hash(text: pl.Series) -> pl.Series:
    """64 bits for each cell. The hash of polars changes between its versions."""
    from pandas.util import hash_array

    codes, distinct = _factorized(text)
    hashes = hash_array(np.asarray(distinct.to_numpy(), object), categorize=False)
    return pl.Series(text.name, hashes.take(codes))


def _categories(column: pl.Series) -> tuple[NDArray[np.uint32], pl.Series]:
    """A categorical column's codes, and its cell for each. One out of use is like the first row."""
    cells = categories_of(column).extend_constant(None, 1)
    codes = column.to_physical().fill_null(len(cells) - 1).to_numpy()
    is_used = np.zeros(len(cells), bool)
    is_used[codes] = True
    return codes, cells[np.where(is_used, np.arange(len(cells)), codes[0]) if len(codes) else []]


def _factorized(column: pl.Series, seed: int = 0) -> tuple[NDArray[np.uint32], pl.Series]:
    """The distinct cells, and each row's position among them.

    polars' hash tables take several times as long once they outgrow the processor's cache. Here
    each slot takes the last row that hashes to it, and the rows that lose have another round.
    """
    bits = max(len(column).bit_length() - 1, 8)
    table, codes = np.zeros(1 << bits, np.uint32), np.empty(len(column), np.uint32)
    parts = [slice(at, at + _AT_ONCE) for at in range(0, len(column) + 1, _AT_ONCE)]
    for part in parts:
        slots = (column[part].hash(seed).to_numpy() >> np.uint64(64 - bits)).view(np.int64)
        codes[part], table[slots] = slots, np.arange(len(slots), dtype=np.uint32) + part.start + 1
    taken = np.flatnonzero(table)
    cells = column.gather(table[taken] - 1)
    table[taken] = np.arange(len(taken))
    losers = []
    for part in parts:
        codes[part] = table.take(codes[part])
        losers.append(cells.gather(codes[part]).ne_missing(column[part]))
    if (lost := pl.concat(losers)).any():
        more_codes, more_cells = _factorized(column.filter(lost), seed + 1)
        codes[lost.arg_true().to_numpy()] = more_codes + len(cells)
        cells = pl.concat([cells, more_cells], rechunk=True)
    return codes, cells
