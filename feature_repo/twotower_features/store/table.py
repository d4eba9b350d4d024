"""A stored table: the events or the profiles, as shards that together hold every range of users."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from math import ceil
from typing import Self

import polars as pl
from pydantic import BaseModel

from twotower_core.runtime.executor import Executor
from twotower_core.runtime.storage import Storage
from twotower_features.ingest.source_files import SourceFiles
from twotower_features.store.files import load, save
from twotower_features.store.merge import Change, merge
from twotower_features.store.shard import Shard
from twotower_features.store.spill import Run, Spill, spill
from twotower_features.store.states import drawn
from twotower_features.store.tally import Tally
from twotower_features.user_ranges import EVERYONE, UserRange

# A shard is cut into pieces of about this size when it is half as large again.
SHARD_ROWS = 1_000_000
SAMPLE_ROWS = 750_000  # A sample is drawn again when it is twice or half this size.

_MARKS_A_SHARD = 128


class StoredTable(BaseModel, frozen=True):
    sources: SourceFiles = SourceFiles()
    shards: tuple[Shard, ...] = (Shard(),)
    sample_share: float = 1
    sample: Shard | None = None  # A copy of the rows of that share of users, unless it is all.
    tally: str | None = None
    witnesses: str | None = None

    @property
    def files(self) -> list[str]:
        shards = [*self.shards, *filter(None, [self.sample])]
        own = filter(None, [self.tally, self.witnesses])
        return [*own, *(name for shard in shards for name in shard.files)]

    def read(
        self,
        storage: Storage,
        users: UserRange = EVERYONE,
        where: pl.Expr | None = None,
        columns: Sequence[str] | None = None,
    ) -> pl.DataFrame:
        """Some rows, in order. `columns` has `user` among them."""
        shards = [shard for shard in self.shards if shard.users.overlaps(users)] or self.shards[:1]
        return pl.concat(shard.read(storage, users, where, columns) for shard in shards)

    def read_sample(self, storage: Storage, columns: Sequence[str] | None = None) -> pl.DataFrame:
        return (self.sample or self).read(storage, columns=columns)

    def read_tally(self, storage: Storage) -> Tally:
        return Tally(load(storage, self.tally)) if self.tally else Tally()

    def changed(
        self, change: Change, spills: Sequence[Spill], executor: Executor, staying: float = 1
    ) -> Self:
        """The table with a change and new rows. About a share of the stored rows is `staying`."""
        storage, commit = change.storage, change.commits[-1]
        calls = (call for shard in self.shards for call in _calls(storage, shard, spills, staying))
        shards, tally = [], self.read_tally(storage)
        for shard, added in executor(partial(merge, change), calls):
            shards.append(shard)
            tally += added
        storage.remove(each.rows for each in spills if isinstance(each.rows, str))
        if tuple(shards) == self.shards:
            return self
        update = {"shards": tuple(shards), "tally": save(storage, commit, tally.counts)}
        return self.model_copy(update=update)._resampled(self, change, executor)

    def _resampled(self, before: Self, change: Change, executor: Executor) -> Self:
        storage, total = change.storage, sum(shard.rows for shard in self.shards)
        share, sample = self.sample_share, self.sample
        if total <= 2 * SAMPLE_ROWS and (share == 1 or total <= SAMPLE_ROWS):
            return self.model_copy(update={"sample_share": 1, "sample": None})
        if sample and SAMPLE_ROWS / 2 <= total * share <= 2 * SAMPLE_ROWS:
            shards = [shard for shard in self.shards if shard not in before.shards]
        else:
            share, sample, shards = SAMPLE_ROWS / total, Shard(), list(self.shards)
        copy = partial(_rows_to_copy, storage, share, change.commits[-1] if sample.base else None)
        rows = pl.concat(executor(copy, ((shard,) for shard in shards)))
        users = pl.concat([rows["user"].unique(), pl.Series(change.erased, dtype=pl.String)])
        sample = sample.replacing(storage, users, rows, change.commits, purge=bool(change.erased))
        return self.model_copy(update={"sample_share": share, "sample": sample})


def spilled(chunks: Iterable[pl.DataFrame], storage: Storage, commit: int) -> list[Spill]:
    return spill(chunks, storage, commit, _batch_rows(), SHARD_ROWS * 3 // 2)


def _batch_rows() -> int:
    return ceil(SHARD_ROWS / _MARKS_A_SHARD)


def _calls(
    storage: Storage, shard: Shard, spills: Sequence[Spill], staying: float
) -> Iterator[tuple[Shard, list[Run], bool]]:
    """The shard with its new rows, in several pieces if it would grow too large."""
    marks = pl.concat([pl.Series(dtype=pl.String), *(each.marks[:-1] for each in spills)])
    marks = marks.to_frame("user").filter(shard.users.holds()).to_series()
    rows, pieces = shard.rows * staying + len(marks) * _batch_rows(), [shard.users]
    if rows > 1.5 * SHARD_ROWS:
        if shard.base and staying:
            stored = shard.read(storage, columns=["user"])["user"]
            marks = pl.concat([marks, stored.gather_every(ceil(_batch_rows() / staying))])
        pieces = shard.users.cut(marks, ceil(rows / SHARD_ROWS))
    for users in pieces:
        runs = [each.of(users) for each in spills]
        piece = shard.model_copy(update={"low": users.low, "high": users.high})
        yield piece, [run for run in runs if run.batches] or runs[:1], len(pieces) > 1


def _rows_to_copy(storage: Storage, share: float, commit: int | None, shard: Shard) -> pl.DataFrame:
    """A shard's rows that are in the sample: all, or those in the files that a commit wrote."""
    if commit and shard.recent:
        shard = Shard(base=shard.recent)
    return shard.read(storage, where=drawn(share))
