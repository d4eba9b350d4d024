"""The event log as arrays sorted by user and time. A history is a slice of it, never a copy."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import NOT_LISTED, Catalogue
from twotower_core.data.history import History
from twotower_core.ragged import offsets_of, owners_of, ranges
from twotower_core.spec import Spec


@dataclass(frozen=True)
class EventLog:
    """Every event, as arrays. Position `n` in them is row `n` of `Dataset.events`."""

    user_ids: pl.Series  # Elsewhere a user is their position here.
    offsets: Ints  # Ragged: each user's events, oldest first.
    item: Ints
    time: Ints
    weight: Floats
    lat: Floats
    lon: Floats

    @classmethod
    def of(cls, spec: Spec, events: pl.DataFrame, catalogue: Catalogue) -> Self:
        users = events["user"].rle().struct.unnest()
        weight = events["kind"].replace_strict(spec.events.weights, return_dtype=pl.Float32)
        return cls(
            user_ids=users["value"],
            offsets=offsets_of(users["len"].cast(pl.Int64).to_numpy()),
            item=catalogue.rows(events["item"]),
            time=events["time"].dt.epoch("us").to_numpy(),
            weight=weight.to_numpy(),
            lat=events["lat"].to_numpy(),
            lon=events["lon"].to_numpy(),
        )

    def listed(self) -> Self:
        """The log without the events whose item the catalogue lacks. Every user stays."""
        at = np.flatnonzero(self.item != NOT_LISTED)
        return self.take(at, at.searchsorted(self.offsets))

    def take(self, at: Ints, offsets: Ints) -> Self:
        """The events at some positions, divided anew among the users."""
        return type(self)(
            self.user_ids,
            offsets,
            self.item[at],
            self.time[at],
            self.weight[at],
            self.lat[at],
            self.lon[at],
        )

    def positions_at(self, ids: pl.Series, time: Ints) -> tuple[Ints, Ints]:
        """For `history`: some users, and where their events before some times end.

        A user who is not in the log gets an empty history.
        """
        users = pl.Series(np.arange(len(self.user_ids)))
        user = ids.replace_strict(
            self.user_ids, users, default=-1, return_dtype=pl.Int64
        ).to_numpy()
        # Complex numbers sort by their real part and then by their imaginary part.
        end = (owners_of(self.offsets) + 1j * self.time).searchsorted(user + 1j * time)
        return user.clip(0), end

    def history(self, user: Ints, end: Ints, limit: int) -> History:
        """Each user's last `limit` events before the position `end`."""
        lengths = np.minimum(end - self.offsets[user], limit)
        at = -ranges(1 - end, lengths)
        return History(
            offsets_of(lengths),
            self.item[at],
            self.time[at],
            self.weight[at],
            self.lat[at],
            self.lon[at],
        )
