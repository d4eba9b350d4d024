"""What the model knows of a user: their newest events, in place of a user id."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from twotower_core.arrays import Floats, Ints


@dataclass(frozen=True)
class History:
    """Each request's past events, as a ragged array in the reverse of the log's order.

    That is newest first, and events at one time by descending item id and kind.
    """

    offsets: Ints
    item: Ints  # Catalogue rows.
    time: Ints
    weight: Floats  # The weight of the event's kind.
    lat: Floats  # Where the user was; NaN if unknown.
    lon: Floats

    @classmethod
    def empty(cls, requests: int) -> Self:
        """The histories of users with no events."""
        ints, floats = np.zeros(0, np.int64), np.zeros(0)
        return cls(
            np.zeros(requests + 1, np.int64), ints, ints, floats.astype(np.float32), floats, floats
        )

    def last_places(self) -> tuple[Floats, Floats]:
        """The latitude and longitude of each history's newest event that has them, or NaN."""
        placed = np.append(np.flatnonzero(~np.isnan(self.lat)), self.offsets[-1])
        newest = placed[placed.searchsorted(self.offsets[:-1])]
        newest[newest >= self.offsets[1:]] = -1
        return np.append(self.lat, np.nan)[newest], np.append(self.lon, np.nan)[newest]
