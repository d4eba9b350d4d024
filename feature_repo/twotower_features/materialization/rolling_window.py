"""The events that have left a rolling export, which users have seen all the same.

A window may keep a few stray old rows, so its edge is taken to reach past its oldest 1%. When the
days up to that edge change, the stored events before the new edge that the export lacks have
expired. They come from the stored histories, and from a file of those that no history lists.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from twotower_core.data.clock import DAY, to_datetime
from twotower_core.data.columns import label_column
from twotower_core.data.dataset import EVENTS, TIME
from twotower_core.runtime.parquet import bounds, parquet_writer, read_footer, scan_parquet
from twotower_core.runtime.storage import Storage
from twotower_features.journal.entries import matches
from twotower_features.journal.journal import Journal
from twotower_features.materialization.writer import Writer
from twotower_features.offline import OfflineTable
from twotower_features.store.market import StoredMarket
from twotower_features.store.states import State, in_state
from twotower_features.user_ranges import UserRange
from twotower_features.views import USER_HISTORY, USER_ID

EXPIRY = "expiry"
_EXPIRED, _UNLISTED = "expired.parquet", "unlisted.parquet"
_STAMP = "twotower"  # In the first file's metadata: the window's edge, and a digest of its days.
_STRAYS = 0.01

_PAIR = ["user", "item"]
_SCHEMA = pl.Schema({name: EVENTS[name] for name in (*_PAIR, "kind", "time")})


@dataclass
class RollingWindow:
    """Of each user's expired events with one item and kind, the first and the last are kept."""

    writer: Writer
    histories: Mapping[str, StoredMarket]  # The tables for each history key, the spec's first.
    journal: Journal
    before: int | None = None  # For a backfill, which changes no file: its cutoff.

    @cached_property
    def retractions(self) -> pl.DataFrame:
        return self.journal.retractions()

    @property
    def has_edge(self) -> bool:
        """Whether the files were there before this run. If not, every user is to be looked at."""
        return self._previous[0] is not None

    def expired(self, users: UserRange) -> pl.DataFrame:
        """The `user`, `item`, `kind` and `time` of some users' events before the window."""
        if self.before is None:
            return self._standing(_read(self._folder, _EXPIRED, users))
        events = (
            self._after_moving(users) if self._has_moved else _read(self._folder, _EXPIRED, users)
        )
        return self._standing(
            events.filter((pl.col("time") < to_datetime(self.before)).fill_null(True))
        )

    def follow(self, ranges: Sequence[UserRange]) -> None:
        """Bring the files up to date, before the views are. Only users in `ranges` have changed."""
        if self._has_moved:
            is_first = not self._tables  # No event is stored yet, so none can have expired.
            _rewrite(
                self._folder,
                _EXPIRED,
                [] if is_first else ranges,
                self._after_moving,
                self._stamp(self._edge),
            )
        has_long = any(
            max(market.tally["activity"], default=0) > market.spec.model.history
            for market in self.histories.values()
        )
        if ranges and (has_long or _stored_rows(self._folder, _UNLISTED)):
            _rewrite(self._folder, _UNLISTED, ranges, self._unlisted, "")

    @property
    def _folder(self) -> Storage:
        return self.writer.repo / EXPIRY

    @cached_property
    def _previous(self) -> tuple[int | None, str]:
        """The last edge, if there was one, and its stamp."""
        stamp = _stamp_of(self._folder, _EXPIRED)
        return int(stamp.split()[0]) if stamp else None, stamp

    @cached_property
    def _has_moved(self) -> bool:
        edge, stamp = self._previous
        has_events = any(market.end for market in self.histories.values())
        return has_events and (edge is None or stamp != self._stamp(edge))

    @cached_property
    def _edge(self) -> int:
        edges = []
        for market in self.histories.values():
            rows = market.tables.events.read_sample(market.storage, ["user", "time", "state"])
            times = rows.filter(in_state(State.USED))["time"].to_physical().to_numpy()
            times = times[times < market.end]
            edges += [int(np.quantile(times, _STRAYS, method="lower"))] if len(times) else []
        return min(edges, default=0)

    def _stamp(self, edge: int) -> str:
        checksums = (market.tally["checksum"].items() for market in self.histories.values())
        days = [[each for each in own if each[0] <= edge // DAY] for own in checksums]
        return f"{edge} {hashlib.sha256(repr(days).encode()).hexdigest()}"

    @cached_property
    def _tables(self) -> list[OfflineTable]:
        views = [USER_HISTORY, *(replace(USER_HISTORY, name=key) for key in self.histories)]
        return [table for view in views if (table := self.writer.offline.table(view)).exists()]

    def _after_moving(self, users: UserRange) -> pl.DataFrame:
        edge, (previous, _) = self._edge, self._previous
        found = [_read(self._folder, _UNLISTED, users).filter(pl.col("time") < to_datetime(edge))]
        found += [_listed_before(table.latest(users), edge) for table in self._tables]
        columns, markets = [*_PAIR, "time"], self.histories.values()
        if previous is None:
            found += [_undated(table.latest(users)) for table in self._tables]
        expired = pl.concat([_read(self._folder, _EXPIRED, users), *found])
        theirs = UserRange.of(expired["user"].unique())  # Normalizing may have changed an id.
        standing = [self.retractions]
        for market in markets:  # The export answers for what it has, or has again.
            standing.append(held := market.events(theirs, columns))
            expired = expired.join(held, on=columns, how="anti")
        if previous is None:
            pairs = pl.concat(rows.select(_PAIR) for rows in standing)
            undated = expired.filter(pl.col("time").is_null()).join(pairs, on=_PAIR, how="anti")
            expired = pl.concat([expired.drop_nulls("time"), undated])
        return _first_and_last(self._standing(expired))

    def _standing(self, events: pl.DataFrame) -> pl.DataFrame:
        """Those of some events that are neither retracted nor an erased user's."""
        market = next(iter(self.histories.values()))
        retracted = matches(self.retractions, events, market.spec.signature, market.precision)
        return events.filter(~self.journal.erased(events["user"]).scatter(retracted["row"], True))

    def _unlisted(self, users: UserRange) -> pl.DataFrame:
        """The events that are too old for their user's history."""
        from_last = pl.len().over("user") - pl.int_range(pl.len()).over("user")
        return pl.concat(
            market.events(users, _SCHEMA.names()).filter(from_last > market.spec.model.history)
            for market in self.histories.values()
        )


def erase_expired(repo: Storage, user_ids: Sequence[str]) -> None:
    folder, users = repo / EXPIRY, UserRange.of(pl.Series(user_ids))
    folder.remove_drafts()
    for file in (_EXPIRED, _UNLISTED):
        if len(_read(folder, file, users)):
            stamp = _stamp_of(folder, file)
            _rewrite(folder, file, [users], lambda _: pl.DataFrame(schema=_SCHEMA), stamp)


def _listed_before(rows: pl.LazyFrame, start: int) -> pl.DataFrame:
    """The events before a time in some stored histories."""
    rows = rows.filter(pl.col("times").list.last() < start)
    events = rows.select(user=USER_ID, item="item_ids", kind="kinds", time="times")
    events = events.explode("item", "kind", "time").filter(pl.col("time") < start)
    return _normalized(events.cast({"time": TIME}).collect())


def _undated(rows: pl.LazyFrame) -> pl.DataFrame:
    """The items that some histories of 0.1.0 knew only as seen."""
    cut = rows.filter(pl.col("event_count") > pl.col("times").list.len())
    pairs = cut.select(user=USER_ID, item=pl.col("seen_item_ids").list.set_difference("item_ids"))
    pairs = pairs.explode("item").drop_nulls().match_to_schema(_SCHEMA, missing_columns="insert")
    return _normalized(pairs.collect())


def _first_and_last(events: pl.DataFrame) -> pl.DataFrame:
    """Two events of a pair are enough for it to outlast the retraction of one."""
    pairs = events.group_by(*_PAIR, "kind").agg(time=pl.min("time"), last=pl.max("time"))
    lasts = pairs.filter(pl.col("last") > pl.col("time")).with_columns(time="last")
    return pl.concat([pairs, lasts]).drop("last").sort("user")


def _normalized(events: pl.DataFrame) -> pl.DataFrame:
    return events.with_columns(label_column(events[name]) for name in _PAIR)


def _read(folder: Storage, file: str, users: UserRange) -> pl.DataFrame:
    def may_match(group: pq.RowGroupMetaData) -> bool:
        found = bounds(group, "user")
        return not found or users.overlaps(UserRange.of(pl.Series(found)))

    if not folder.exists(file):
        return pl.DataFrame(schema=_SCHEMA)
    return scan_parquet(folder, [file], _SCHEMA, may_match).filter(users.holds()).collect()


def _stamp_of(folder: Storage, file: str) -> str:
    is_there = folder.exists(file)
    return read_footer(folder, file).metadata[_STAMP.encode()].decode() if is_there else ""


def _stored_rows(folder: Storage, file: str) -> int:
    return int(read_footer(folder, file).num_rows) if folder.exists(file) else 0


def _rewrite(
    folder: Storage,
    file: str,
    ranges: Sequence[UserRange],
    rows: Callable[[UserRange], pl.DataFrame],
    stamp: str,
) -> None:
    """Replace the rows of some ranges of users. The others' are copied a batch at a time."""
    others = ~pl.any_horizontal(False, *(users.holds() for users in ranges))
    with parquet_writer(folder, file, _SCHEMA, {_STAMP: stamp}) as write:
        if folder.exists(file):
            for batch in scan_parquet(folder, [file], _SCHEMA).filter(others).collect_batches():
                write(batch)
        for users in ranges:
            write(rows(users))
