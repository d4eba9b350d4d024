"""A shard: the rows of a range of users, in two files that are in order of user.

`recent` has all the rows of the users who changed since `base` was written, and stands in for
whatever `base` has of them. When it has grown large, the two become a new base.
"""

from collections.abc import Sequence
from typing import Self

import polars as pl
from pydantic import BaseModel

from twotower_core.runtime.storage import Storage
from twotower_features.store.files import commit_of, save, scan
from twotower_features.store.states import SOUND, State, in_state
from twotower_features.user_ranges import EVERYONE, UserRange

LATEST_USERS = 200

_MOST_RECENT = 0.2  # Of the rows.


class Shard(BaseModel, frozen=True):
    low: str | None = None  # As in a `UserRange`.
    high: str | None = None
    base: str | None = None
    recent: str | None = None
    rows: int = 0
    last_seen: tuple[int, ...] = ()  # The newest sound event of each latest user, newest first.
    last_used: int | None = None  # The newest event that is used.

    @property
    def users(self) -> UserRange:
        return UserRange(self.low, self.high)

    @property
    def files(self) -> list[str]:
        return list(filter(None, (self.base, self.recent)))

    def read(
        self,
        storage: Storage,
        users: UserRange = EVERYONE,
        where: pl.Expr | None = None,
        columns: Sequence[str] | None = None,
    ) -> pl.DataFrame:
        """Some rows, in order. `columns` has `user` among them, and the shard has a base."""
        assert self.base
        wanted = users.holds() if where is None else users.holds() & where
        names = columns or pl.all()
        base = scan(storage, self.base).filter(wanted)
        if not self.recent:
            return base.select(names).collect()
        recent = scan(storage, self.recent)
        changed = _distinct(recent.filter(users.holds()))
        own = recent.filter(wanted).select(names).collect()
        asked = (
            None if users.only is None else users.only.to_frame("user").filter(self.users.holds())
        )
        if asked is not None and len(asked) == len(changed):  # The base has none of them.
            return own
        rest = base.select(names).collect().filter(~pl.col("user").is_in(changed.implode()))
        return _merged(rest, own)

    def changed_since(self, storage: Storage, commit: int) -> pl.Series:
        """The users whose rows a later commit has changed, in no order."""
        later = (name for name in self.files if int(commit_of(name)) > commit)
        found = [_distinct(scan(storage, name).filter(pl.col("commit") > commit)) for name in later]
        return pl.concat([pl.Series("user", dtype=pl.String), *found]).unique()

    def replacing(
        self,
        storage: Storage,
        users: pl.Series,
        rows: pl.DataFrame,
        commits: Sequence[int],
        *,
        purge: bool = False,
    ) -> Self:
        """The shard with new rows for some users, as the last of the store's `commits`.

        Only with `purge` may a user be left no row. No file then has their old ones, or rows from
        beyond the shard's range.
        """
        others = ~pl.col("user").is_in(users.implode())
        if self.base and not purge:
            recent = rows
            if self.recent:
                recent = _merged(scan(storage, self.recent).filter(others).collect(), rows)
            if len(recent) <= _MOST_RECENT * self.rows:
                return self.model_copy(update={"recent": save(storage, commits[-1], recent)})
        if self.base:
            rows = _merged(self.read(storage, self.users).filter(others), rows)
            rows = rows.filter(~in_state(State.GONE) | (pl.col("commit") >= commits[0]))
        update = {"base": save(storage, commits[-1], rows), "recent": None, "rows": len(rows)}
        return self.model_copy(update=update)

    def with_last_times(self, storage: Storage) -> Self:
        """A shard of events with its times brought up to date. The old ones say where to look."""
        time, columns = pl.col("time"), ["user", "time", "state"]
        since = min([*self.last_seen[-1:], self.last_used or 0])
        for start in (since, 0) if len(self.last_seen) == LATEST_USERS else (0,):
            is_late = time >= pl.lit(start).cast(pl.Datetime("us", "UTC"))
            rows = self.read(storage, where=is_late & in_state(*SOUND), columns=columns)
            rows = rows.with_columns(time.dt.epoch("us"))
            last = rows.filter(pl.col("user").ne_missing(pl.col("user").shift(-1)))["time"]
            last_used = rows.filter(in_state(State.USED))["time"].max()
            if len(last) >= LATEST_USERS and last_used:
                break
        last_seen = tuple(last.top_k(LATEST_USERS).sort(descending=True))
        return self.model_copy(update={"last_seen": last_seen, "last_used": last_used})


def _distinct(rows: pl.LazyFrame) -> pl.Series:
    return rows.select("user").collect().to_series().rle().struct.field("value").alias("user")


def _merged(first: pl.DataFrame, second: pl.DataFrame) -> pl.DataFrame:
    """The rows of two tables that share no user, in order."""
    if first.is_empty() or second.is_empty():
        return second if first.is_empty() else first
    return first.merge_sorted(second, "user")
