"""The arithmetic of ragged arrays.

A ragged array is flat values plus `offsets`: row `r` owns `values[offsets[r]:offsets[r + 1]]`.
"""

import numpy as np

from twotower_core.arrays import Ints


def offsets_of(lengths: Ints) -> Ints:
    """The offsets of rows with these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def owners_of(offsets: Ints) -> Ints:
    """The row that each flat value belongs to."""
    return np.repeat(np.arange(len(offsets) - 1), offsets[1:] - offsets[:-1])


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """`arange(start, start + length)` for each pair, joined end to end."""
    offsets = offsets_of(lengths)
    positions: Ints = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], lengths)
    return positions


def take_rows(offsets: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The offsets of some rows on their own, and where their values lie in the flat array."""
    lengths = offsets[rows + 1] - offsets[rows]
    return offsets_of(lengths), ranges(offsets[rows], lengths)
