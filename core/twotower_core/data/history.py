"""What the model knows of a user: their newest events, in place of a user id."""

from dataclasses import dataclass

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
