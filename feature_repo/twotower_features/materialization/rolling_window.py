"""The events that have left a rolling export, which users have seen all the same.

The export's window starts at its oldest event. When that start moves on, the events before it are
taken from the stored histories. Those that a history is too short to list wait in a file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from twotower_core.data.columns import label_column
from twotower_core.data.dataset import EVENTS, TIME
from twotower_core.data.market import Market
from twotower_core.ragged import ranges
from twotower_core.runtime.files import atomic, remove_drafts
from twotower_features.journal.journal import Journal
from twotower_features.offline import OfflineTable
from twotower_features.views import USER_HISTORY, USER_ID

_FOLDER = "expiry"
_EXPIRED, _UNLISTED = "expired.parquet", "unlisted.parquet"
_STAMP = "twotower"  # In a file's metadata: the window's start, or a checksum of the rows.

_PAIR = ["user", "item"]
_SCHEMA = {name: EVENTS[name] for name in (*_PAIR, "kind", "time")}


def expired_events(
    repo: Path, histories: Mapping[str, Market], journal: Journal, *, save: bool
) -> pl.DataFrame:
    """The `user`, `item`, `kind` and `time` of events before the window, sorted by user.

    `histories` has the tables for each history key. Call this before their views are updated. Of
    each user's events with one item and kind, only the first and the last are kept.
    """
    folder, markets = repo / _FOLDER, list(histories.values())
    expired = stored = _read(folder / _EXPIRED)
    stamp = _stamp(folder / _EXPIRED)
    previous = int(stamp) if stamp else None
    starts = [int(market.log.time.min()) for market in markets if len(market.log.time)]
    start = min(starts, default=previous)

    if start is not None and (previous is None or start > previous):
        tables = [OfflineTable(repo, replace(USER_HISTORY, name=key)) for key in histories]
        tables = [each for each in (OfflineTable(repo, USER_HISTORY), *tables) if each.exists()]
        unlisted = _read(folder / _UNLISTED).filter(pl.col("time").dt.epoch("us") < start)
        found = [unlisted, *(_listed_before(table, start) for table in tables)]
        if previous is None:
            standing = [*(market.dataset.events for market in markets), journal.retractions()]
            found += [_undated(table, standing) for table in tables]
        leaving = pl.concat(found)
        expired = _first_and_last(pl.concat([expired, leaving.filter(~journal.withheld(leaving))]))
    elif start != previous:  # The window reaches further back, and answers for what it has again.
        for market in markets:
            again = market.dataset.events.select(*_PAIR, "time")
            expired = expired.join(again, on=again.columns, how="anti", maintain_order="left")
    if len(expired) and (withheld := journal.withheld(expired)).any():
        expired = expired.filter(~withheld)

    if save and start is not None:
        if expired is not stored:
            _write(folder / _EXPIRED, expired, str(start))
        unlisted = pl.concat(map(_unlisted, markets))
        if (checksum := str(unlisted.hash_rows().to_numpy().sum())) != _stamp(folder / _UNLISTED):
            _write(folder / _UNLISTED, unlisted, checksum)
    return expired


def erase_expired(repo: Path, user_ids: Sequence[str]) -> None:
    remove_drafts(repo / _FOLDER)
    for file in (repo / _FOLDER / _EXPIRED, repo / _FOLDER / _UNLISTED):
        events = _read(file)
        if (theirs := events["user"].is_in(user_ids)).any():
            _write(file, events.filter(~theirs), _stamp(file))


def _listed_before(table: OfflineTable, start: int) -> pl.DataFrame:
    """The events before a time in the users' stored histories."""
    rows = table.latest().filter(pl.col("times").list.last() < start)
    events = rows.select(user=USER_ID, item="item_ids", kind="kinds", time="times")
    events = events.explode("item", "kind", "time").filter(pl.col("time") < start)
    return _normalized(events.cast({"time": TIME}).collect())


def _undated(table: OfflineTable, standing: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """The items that 0.1.0 knew only as seen, less those that some `standing` row accounts for."""
    cut = table.latest().filter(pl.col("event_count") > pl.col("times").list.len())
    pairs = cut.select(user=USER_ID, item=pl.col("seen_item_ids").list.set_difference("item_ids"))
    pairs = pairs.explode("item").drop_nulls().match_to_schema(_SCHEMA, missing_columns="insert")
    undated = _normalized(pairs.collect())
    for rows in standing:
        undated = undated.join(rows.select(_PAIR), on=_PAIR, how="anti")
    return undated


def _unlisted(market: Market) -> pl.DataFrame:
    """The events that are too old for their user's history."""
    offsets = market.log.offsets
    excess = np.maximum(np.diff(offsets) - market.spec.model.history, 0)
    return market.dataset.events.select(*_SCHEMA)[ranges(offsets[:-1], excess)]


def _first_and_last(events: pl.DataFrame) -> pl.DataFrame:
    """Two events of a pair are enough for it to outlast the retraction of one."""
    pairs = events.group_by(*_PAIR, "kind").agg(time=pl.min("time"), last=pl.max("time"))
    lasts = pairs.filter(pl.col("last") > pl.col("time")).with_columns(time="last")
    return pl.concat([pairs, lasts]).drop("last").sort("user")


def _normalized(events: pl.DataFrame) -> pl.DataFrame:
    return events.with_columns(label_column(events[name]) for name in _PAIR)


def _read(file: Path) -> pl.DataFrame:
    return pl.read_parquet(file, glob=False) if file.exists() else pl.DataFrame(schema=_SCHEMA)


def _stamp(file: Path) -> str:
    return pq.read_metadata(file).metadata[_STAMP.encode()].decode() if file.exists() else ""


def _write(file: Path, events: pl.DataFrame, stamp: str) -> None:
    with atomic(file) as draft:
        events.lazy().sink_parquet(
            draft, compression="lz4", metadata={_STAMP: stamp}, sync_on_close="data"
        )
