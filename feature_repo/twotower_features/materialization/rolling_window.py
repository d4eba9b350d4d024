"""The events that have left a rolling export, which users have seen all the same.

A window may keep a few stray old rows, so its edge is taken to reach past its oldest 1%. When the
events up to that edge change, the stored ones before the new edge that the export lacks have
expired. They come from the stored histories, and from a file of those that no history lists.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow.parquet as pq

from twotower_core.arrays import Ints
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
_STAMP = "twotower"  # In a file's metadata: the window's edge, or a checksum of the rows.
_STRAYS = 0.01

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
    previous = int(stamp.split()[0]) if stamp else None
    times = [market.log.time for market in markets if len(market.log.time)]

    if times and (previous is None or stamp != _edge_stamp(times, previous)):
        edge = min(int(np.quantile(each, _STRAYS, method="lower")) for each in times)
        stamp, before_edge = _edge_stamp(times, edge), pl.col("time").dt.epoch("us") < edge
        tables = [OfflineTable(repo, replace(USER_HISTORY, name=key)) for key in histories]
        tables = [each for each in (OfflineTable(repo, USER_HISTORY), *tables) if each.exists()]
        found = [_read(folder / _UNLISTED).filter(before_edge)]
        found += [_listed_before(table, edge) for table in tables]
        if previous is None:
            standing = [*(market.dataset.events for market in markets), journal.retractions()]
            found += [_undated(table, standing) for table in tables]
        leaving = pl.concat(found)
        expired = pl.concat([expired, leaving.filter(~journal.withheld(leaving))])
        for market in markets:  # The export answers for what it has, or has again.
            held = market.dataset.events.select(*_PAIR, "time")
            held = held.filter(market.log.time <= max(edge, previous or edge))
            expired = expired.join(held, on=held.columns, how="anti")
        expired = _first_and_last(expired)
    if len(expired) and (withheld := journal.withheld(expired)).any():
        expired = expired.filter(~withheld)

    if save and stamp:
        if expired is not stored:
            _write(folder / _EXPIRED, expired, stamp)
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


def _edge_stamp(times: Sequence[Ints], edge: int) -> str:
    """The edge, and how many events each reading of the tables has up to it."""
    return " ".join(map(str, [edge, *((each <= edge).sum() for each in times)]))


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
