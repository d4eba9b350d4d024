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
    in_doubt: pl.Expr | None = None  # The stored rows whose state may be another now.
    rules: Callable[[pl.DataFrame, Ints], pl.DataFrame] | None = None
    file_order: dict[int, int] | None = None  # Where each origin comes in the order of names.


def merge(change: Change, shard: Shard, runs: Sequence[Run], is_cut: bool) -> tuple[Shard, Tally]:
    """The shard with a change and some new rows, and what that adds to the tally.

    A shard that `is_cut` from a larger one still has that one's files.
    """
    storage, erased = change.storage, pl.col("user").is_in(change.erased)
    new = [run.read(storage, shard.users) for run in runs]
    if not shard.base:
        rows = _ruled(change, pl.concat(new)).with_columns(
            commit=pl.lit(change.commits[-1], pl.Int64)
        )
        return _finished(change, shard, rows["user"].clear(), rows, purge=False), change.tally(rows)

    users = [rows["user"] for rows in new]
    if doubts := [
        each
        for each in (change.stale, change.in_doubt, erased if change.erased else None)
        if each is not None
    ]:
        users.append(shard.read(storage, shard.users, pl.any_horizontal(doubts), ["user"])["user"])
    concerned = pl.concat([pl.Series("user", dtype=pl.String), *users]).unique()
    if concerned.is_empty() and not is_cut:
        return shard, Tally()
    stored = shard.read(storage, UserRange.of(concerned))
    old = stored.filter(~in_state(State.GONE))
    kept = old.filter(~erased if change.stale is None else ~erased & ~change.stale)
    rows = _ruled(change, pl.concat([kept, *new]))

    now = pl.lit(change.commits[-1], pl.Int64)
    before, after = _digests(old), _digests(rows)
    same = before.join(after, on=["user", "digest"], how="semi")
    commit = pl.col("user").replace_strict(same["user"], same["commit"], default=now)
    rows = rows.with_columns(commit=commit if len(same) else now)
    has_changed = ~pl.col("user").is_in(same["user"].implode())
    added = change.tally(rows.filter(has_changed)) - change.tally(old.filter(has_changed))

    gone = stored.filter(~erased, ~pl.col("user").is_in(after["user"].implode()))
    if len(gone):
        marks = gone.unique("user").select(
            "user", "draw", state=pl.lit(State.GONE.value, pl.UInt8), commit=now
        )
        rows = pl.concat([rows, marks], how="diagonal").sort("user", maintain_order=True)
    purge = is_cut or bool(change.erased and stored.select(erased.any()).item())
    if not purge and rows.equals(stored):
        return shard, Tally()
    shard = shard.model_copy(update={"rows": shard.rows + len(rows) - len(stored)})
    return _finished(change, shard, concerned, rows, purge=purge), added


def _ruled(change: Change, rows: pl.DataFrame) -> pl.DataFrame:
    if rows.is_empty() or not (change.rules and change.file_order):
        return rows
    order = np.zeros(max(change.file_order) + 1, np.int64)
    order[list(change.file_order)] = list(change.file_order.values())
    return change.rules(rows.rechunk(), order[rows["origin"].to_numpy()])


def _digests(rows: pl.DataFrame) -> pl.DataFrame:
    """Each user's `commit`, and a `digest` of their rows that ignores where those came from."""
    content = rows.drop("origin", "row", "commit").hash_rows()
    narrow = rows.select("user", "commit", digest=content)
    return narrow.group_by("user").agg(pl.first("commit"), pl.sum("digest"))


def _finished(
    change: Change, shard: Shard, users: pl.Series, rows: pl.DataFrame, *, purge: bool
) -> Shard:
    shard = shard.replacing(change.storage, users, rows, change.commits, purge=purge)
    return shard.with_last_times(change.storage) if "time" in rows else shard
