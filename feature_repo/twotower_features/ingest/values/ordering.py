"""Sorting rows by several keys of whole numbers.

NumPy sorts plain numbers many times as fast as polars sorts rows. So a number is made of as
many of the keys' bits as fit beside the row's position, and rows that tie have another round.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_WORD = 63  # Bits.


def stable_order(keys: Sequence[NDArray[Any]]) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
    """The rows in order of some keys, and whether each has the same keys as the one before it."""
    count = len(keys[0])
    order, is_repeat = np.arange(count), np.zeros(count, bool)
    unsorted = [(key, int(key.min()), int(np.ptp(key)).bit_length()) for key in keys if count]

    # The rows that tie so far: their places in `order`, and each one's run and place in that.
    places: NDArray[np.int64] | slice = slice(None)
    rows, run, offset = places, np.zeros(count, np.int64), order
    while len(run):
        offset_bits = int(offset.max()).bit_length()
        room, packed = _WORD - int(run[-1]).bit_length() - offset_bits, run
        while unsorted and room:
            key, least, width = unsorted.pop(0)
            taken = min(width, room)
            bits = np.subtract(key[rows], least, dtype=np.int64)
            bits >>= width - taken
            bits &= (1 << taken) - 1
            packed <<= taken
            packed |= bits
            room -= taken
            unsorted[:0] = [(key, least, width - taken)] * (taken < width)
        packed <<= offset_bits
        packed |= offset
        packed.sort()
        moved = packed & ((1 << offset_bits) - 1)
        if isinstance(places, slice):
            order = moved
        else:
            order[places] = order[places - offset + moved]

        packed >>= offset_bits
        ties = np.concatenate([[False], packed[1:] == packed[:-1]])
        is_repeat[places] = ties
        tied = np.flatnonzero(ties | np.roll(ties, -1)) if unsorted else np.arange(0)
        places = tied if isinstance(places, slice) else places[tied]
        rows, run = order[places], np.cumsum(~ties[tied]) - 1
        offset = places - places[~ties[tied]][run]
    return order, is_repeat
