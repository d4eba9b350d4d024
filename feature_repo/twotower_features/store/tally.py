"""Counts that add up over users. A change adds its users' new counts, and takes away their old."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.clock import DAY
from twotower_features.ingest.values.codes import stable_hash
from twotower_features.store.states import SOUND, State

BUCKETS = 64  # Of a day's sketch.

Measure = Literal[
    "rows",  # By state.
    "users",  # By the key 0: those with a used row.
    "checksum",  # By day: of the used events.
    "item",  # By item: its used events, if they were asked for.
    # The others are of the sound events.
    "events",  # By day.
    "visitors",  # By day: the users with events.
    "sketch",  # By day and bucket: a count sketch of the distinct pairs of user and item.
    "activity",  # By number of events: the users who have so many.
]

_SCHEMA = pl.Schema({"measure": pl.String, "key": pl.Int64, "item": pl.String, "count": pl.Int64})
_MIXER = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Tally:
    counts: pl.DataFrame = field(default_factory=lambda: pl.DataFrame(schema=_SCHEMA))

    @classmethod
    def of_profiles(cls, rows: pl.DataFrame) -> Self:
        return cls(_counted("rows", rows["state"].to_numpy()))

    @classmethod
    def of_events(
        cls, rows: pl.DataFrame, *, by_item: bool = False, sound: Sequence[State] = SOUND
    ) -> Self:
        """The counts of some users' rows, which are in order of user and time."""
        if rows.is_empty():
            return cls()
        state, time = rows["state"].to_numpy(), rows["time"].to_physical().to_numpy()
        user, day = rows["user"].rle_id().to_numpy().astype(np.int64), time // DAY
        draw = rows["draw"].to_numpy().astype(np.uint64)
        pair = (stable_hash(rows["item"]).to_numpy() ^ draw) * _MIXER  # Its high bits mix best.
        used = state == State.USED
        event = ((pair ^ time.view(np.uint64)) * _MIXER >> np.uint64(40)).astype(np.int64)
        parts = [
            _counted("rows", state),
            _counted("users", np.zeros(np.count_nonzero(np.bincount(user[used])), np.int64)),
            _counted("checksum", day[used], event[used]),
        ]
        if by_item:
            items = rows.filter(used).group_by("item").agg(count=pl.len().cast(pl.Int64))
            parts.append(items.with_columns(measure=pl.lit("item")))

        is_sound = np.isin(state, sound, kind="table")
        user, day, pair = user[is_sound], day[is_sound], pair[is_sound]
        visits = (np.diff(user, prepend=-1) != 0) | (np.diff(day, prepend=-1) != 0)
        pairs = np.sort(day << 47 | (pair >> np.uint64(17)).astype(np.int64))
        pairs = pairs[np.diff(pairs, prepend=-1) != 0]
        events = np.bincount(user)
        parts += [
            _counted("events", day),
            _counted("visitors", day[visits]),
            _counted("sketch", (pairs >> 41), 2 * (pairs >> 40 & 1) - 1),
            _counted("activity", events[events > 0]),
        ]
        return cls(pl.concat(parts, how="diagonal").select(_SCHEMA.names()))

    def __add__(self, other: Self) -> Self:
        both = pl.concat([self.counts, other.counts])
        sums = both.group_by("measure", "key", "item").agg(pl.sum("count"))
        return type(self)(sums.filter(pl.col("count") != 0))

    def __sub__(self, other: Self) -> Self:
        return self + type(self)(other.counts.with_columns(-pl.col("count")))

    def __getitem__(self, measure: Measure) -> dict[int, int]:
        """The counts that are not 0, in order of key. A day is counted from 1970, in UTC."""
        return dict(self.counts.filter(measure=measure).sort("key").select("key", "count").rows())

    def rows(self, *states: State) -> int:
        counts = self["rows"]
        return sum(counts.get(state, 0) for state in states)

    @property
    def users(self) -> int:
        return self["users"].get(0, 0)

    @property
    def items(self) -> pl.Series:
        return self.counts.filter(measure="item")["item"].sort()


def _counted(measure: Measure, keys: Ints, weights: Ints | None = None) -> pl.DataFrame:
    least = int(keys.min()) if len(keys) else 0
    counts = np.bincount(keys - least, weights).astype(np.int64)
    found = np.flatnonzero(counts)
    frame = pl.DataFrame({"key": found + least, "count": counts[found]})
    return frame.with_columns(measure=pl.lit(measure)).match_to_schema(
        _SCHEMA, missing_columns="insert"
    )
