"""One commit's work on one shard. Only the users whom it may concern are read and written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.runtime.storage import Storage
from twotower_features.store.shard import Shard
from twotower_features.store.spill import Run
from twotower_features.store.states import State, in_state
from twotower_features.store.tally import Tally
from twotower_features.user_ranges import UserRange


@dataclass(frozen=True)
class Change:
    """What a commit does to a table, beside adding rows."""

    storage: Storage
    commits: Sequence[int]  # This one is last.
    tally: Callable[[pl.DataFrame], Tally]
    erased: Sequence[str] = ()
    stale: pl.Expr | None = None  # The stored rows that go.
    in_doubt: Sequence[pl.Expr] = ()  # The stored rows whose state may be another now.
    rules: Callable[[pl.DataFrame, Ints], pl.DataFrame] | None = None
    origins: Sequence[int] = ()  # In the order of their names.


def merge(change: Change, shard: Shard, runs: Sequence[Run], is_cut: bool) -> tuple[Shard, Tally]:
    """The shard with a change and some new rows, and what that adds to the tally.

    A shard that `is_cut` from a larger one still has that one's files.
    """
    storage, now = change.storage, pl.lit(change.commits[-1], pl.Int64)
    new = [run.read(storage, shard.users) for run in runs]
    if not shard.base:
        rows = _ruled(change, pl.concat(new)).with_columns(commit=now)
        return _finished(change, shard, rows["user"].clear(), rows, purge=False), change.tally(rows)
    concerned = _concerned(change, shard, new)
    if concerned.is_empty() and not is_cut:
        return shard, Tally()

    stored = shard.read(storage, UserRange.of(concerned))
    erased = pl.col("user").is_in(change.erased)
    old = stored.filter(~in_state(State.GONE))
    kept = old.filter(~erased if change.stale is None else ~erased & ~change.stale)
    rows = _ruled(change, pl.concat([kept, *new]))

    pairs = _digests(old).join(_digests(rows), on=["user", "content"])
    # Those whose rows were only read again are left where they are.
    moved = ~pl.col("user").is_in(
        pairs.filter(pl.col("places") == pl.col("places_right"))["user"].implode()
    )
    stored, old, rows, same = (each.filter(moved) for each in (stored, old, rows, pairs))
    commit = pl.col("user").replace_strict(same["user"], same["commit"], default=now)
    rows = rows.with_columns(commit=commit if len(same) else now)
    has_changed = ~pl.col("user").is_in(same["user"].implode())
    added = change.tally(rows.filter(has_changed)) - change.tally(old.filter(has_changed))

    if len(gone := stored.filter(~erased, ~pl.col("user").is_in(rows["user"].implode()))):
        state = pl.lit(State.GONE.value, pl.UInt8)
        marks = gone.unique("user").select("user", "draw", state=state, commit=now)
        rows = pl.concat([rows, marks], how="diagonal").sort("user", maintain_order=True)
    purge = is_cut or stored.select(erased.any()).item()
    if not purge and stored.is_empty() and rows.is_empty():
        return shard, Tally()
    shard = shard.model_copy(update={"rows": shard.rows + len(rows) - len(stored)})
    return _finished(change, shard, stored["user"].unique(), rows, purge=purge), added


def _concerned(change: Change, shard: Shard, new: Sequence[pl.DataFrame]) -> pl.Series:
    """The users who have new rows, or stored ones that may change."""
    users, tests = [rows["user"] for rows in new], [*change.in_doubt]
    tests += [] if change.stale is None else [change.stale]
    tests += [pl.col("user").is_in(change.erased)] if change.erased else []
    if tests:
        stored = shard.read(change.storage, shard.users, pl.any_horizontal(tests), ["user"])
        users.append(stored["user"])
    return pl.concat([pl.Series("user", dtype=pl.String), *users]).unique()


def _ruled(change: Change, rows: pl.DataFrame) -> pl.DataFrame:
    if rows.is_empty() or not change.rules:
        return rows
    order = np.zeros(max(change.origins) + 1, np.int64)
    order[list(change.origins)] = np.arange(len(change.origins))
    return change.rules(rows.rechunk(), order[rows["origin"].to_numpy()])


def _digests(rows: pl.DataFrame) -> pl.DataFrame:
    """Each user's `commit`, and digests of their rows' `content` and of the `places` of that."""
    content, places = rows.drop("origin", "row", "commit").hash_rows(), rows.select("origin", "row")
    narrow = rows.select(
        "user", "commit", content=content, places=places.with_columns(content).hash_rows()
    )
    return narrow.group_by("user").agg(pl.first("commit"), pl.sum("content", "places"))


def _finished(
    change: Change, shard: Shard, users: pl.Series, rows: pl.DataFrame, *, purge: bool
) -> Shard:
    shard = shard.replacing(change.storage, users, rows, change.commits, purge=purge)
    return shard.with_last_times(change.storage) if "time" in rows else shard
