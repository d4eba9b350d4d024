"""Feast's offline store: a folder of Parquet files for each view, holding only what changed.

A row is true from its event time until the entity's next row, and of two rows with one event time
the later written wins, as in Feast. A removed entity gets a row of nulls. Every file is valid
without the others of its snapshot, so an interrupted write leaves nothing to repair.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Any

import polars as pl
import pyarrow.parquet as pq

from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.data.dataset import TIME
from twotower_core.runtime.files import atomic, remove, remove_drafts
from twotower_features.user_ranges import EVERYONE, UserRange
from twotower_features.views import CREATED_TIME, DIGEST, EVENT_TIME, View, offline_path

_ROWS_FOLDED_AT_ONCE, _MARK_EVERY = 500_000, 1000


@dataclass(frozen=True)
class OfflineTable:
    """One view's `<created>-<part>.parquet` files. Change them under the repository's lock."""

    repo: Path
    view: View

    def exists(self) -> bool:
        return bool(self._files())

    def conform(self) -> None:
        """Give all files the view's columns, as Feast requires. A new feature was null before."""
        if not self.exists():
            self._save(pl.LazyFrame(schema=self._schema), self._folder / f"{0:020}-0.parquet")
        for file in self._files():
            if (found := _scan([file]).collect_schema()) != self._schema:
                kept = [name for name, dtype in found.items() if self._schema.get(name) == dtype]
                outdated = pl.col(DIGEST) * 0  # Matches no row now, and leaves a removal null.
                self._save(self._widened(_scan([file]).select(kept).with_columns(outdated)), file)

    @property
    def last_snapshot(self) -> int:
        """When the newest file was created, which tells whether anything was added."""
        return _created(self._files()[-1]) if self.exists() else -1

    def digests(self, time: datetime, among: Iterable[UserRange]) -> Iterator[pl.DataFrame]:
        """For each range, the key and digest of every entity that existed at a time.

        Files that are added meanwhile are not read.
        """
        key, files = self.view.key, self._files()

        def of(ids: UserRange) -> pl.DataFrame:
            rows = _scan(self._holding(files, ids), schema=self._identity, extra_columns="ignore")
            newest = self._newest(rows.filter(pl.col(EVENT_TIME) <= time, ids.holds(key)))
            return newest.select(key, DIGEST).drop_nulls()

        return map(of, among)

    def latest(self, ids: UserRange) -> pl.LazyFrame:
        """The last row of some entities."""
        return self._last_rows(self._files(), ids)

    def as_of(self, ids: pl.Series, times: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
        """The key and some columns of each entity's row at each time; null where it had none."""
        key, order = self.view.key, times.arg_sort()
        rows = _scan(self._files()).filter(UserRange.of(ids.drop_nulls().unique()).holds(key))
        rows = rows.select(key, EVENT_TIME, CREATED_TIME, *columns).sort(EVENT_TIME, CREATED_TIME)
        asked = pl.DataFrame({key: ids, EVENT_TIME: times})[order]
        found = asked.join_asof(rows.collect(), on=EVENT_TIME, by=key, check_sortedness=False)
        return found.select(key, *columns)[order.arg_sort()]

    def new_snapshot(self) -> datetime:
        """A creation time later than any so far, even if the clock was set back."""
        return max(datetime.now(UTC), to_datetime(self.last_snapshot + 1))

    def append(self, rows: pl.DataFrame, time: datetime, created: datetime) -> None:
        """Add rows that have the key and, unless they mark a removal, features and a digest."""
        stamps = {EVENT_TIME: pl.lit(time).cast(TIME), CREATED_TIME: pl.lit(created).cast(TIME)}
        self._add(self._widened(rows.lazy().with_columns(**stamps)), to_micros(created))

    def pin(self, ids: pl.Series, after: datetime, until: datetime, created: datetime) -> None:
        """Restate entities at the next snapshot, so that a backfill changes nothing from then on.

        `until` stands in for that snapshot if it changed no row of this view.
        """
        key, files = self.view.key, self._files()
        rows = _scan([file for file in files if self._extent(file)[1] > after] or files[:1])
        later = rows.filter(pl.col(EVENT_TIME) > after).select(pl.col(EVENT_TIME).min())
        time = later.collect().item() or until
        if time <= after:
            return
        stated = (
            rows.filter(pl.col(EVENT_TIME) == time, UserRange.of(ids).holds(key))
            .select(key)
            .collect()
            .to_series()
        )
        unstated = ids.filter(~ids.is_in(stated.implode()))
        if len(unstated):
            times = pl.repeat(time, len(unstated), dtype=TIME, eager=True)
            self.append(self.as_of(unstated, times, [DIGEST, *self.view.features]), time, created)

    def fold(self, keep: int) -> None:
        """Merge all but the `keep` last written snapshots into one row for each entity."""
        files = self._files()
        snapshots = sorted({_created(file) for file in files})
        if len(snapshots) > keep + max(1, keep // 4):  # Some slack: it rewrites every entity.
            old = [file for file in files if _created(file) < snapshots[-keep]]
            keys = [
                _scan([file]).select(self.view.key).gather_every(_MARK_EVERY).collect()
                for file in old
            ]
            marks = pl.concat(keys).to_series()
            for ids in EVERYONE.cut(marks, len(marks) * _MARK_EVERY // _ROWS_FOLDED_AT_ONCE + 1):
                self._add(self._last_rows(old, ids), _created(old[0]))
            for file in old:
                file.unlink()

    def erase(self, entities: Sequence[str]) -> None:
        remove_drafts(self._folder)
        remove(self._folder.with_suffix(".draft"))  # Where format 1 left its drafts.
        self._delete(pl.col(self.view.key).is_in(entities))

    def discard_after(self, time: datetime) -> None:
        """Remove the snapshots that are stamped later than a time."""
        self._delete(pl.col(EVENT_TIME) > time)

    def drop(self) -> None:
        remove(self._folder)

    @property
    def _folder(self) -> Path:
        return self.repo / offline_path(self.view)

    @property
    def _identity(self) -> dict[str, pl.DataType]:
        return {
            self.view.key: pl.String(),
            EVENT_TIME: TIME,
            CREATED_TIME: TIME,
            DIGEST: pl.UInt64(),
        }

    @property
    def _schema(self) -> dict[str, pl.DataType]:
        return {**self._identity, **self.view.features}

    def _files(self) -> list[Path]:
        return sorted(self._folder.glob("*.parquet"))

    def _widened(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.match_to_schema(self._schema, missing_columns="insert")

    def _delete(self, unwanted: pl.Expr) -> None:
        """Remove some rows, and the files that have no others. The first file always stays."""
        for position, file in enumerate(self._files()):
            found = _scan([file]).select(unwanted).collect().to_series()
            if position and found.all():
                file.unlink()
            elif found.any():
                self._save(_scan([file]).filter(~unwanted), file)

    def _extent(self, file: Path) -> tuple[UserRange, datetime]:
        return _extent(file, self.view.key, file.stat().st_ctime_ns)

    def _holding(self, files: list[Path], ids: UserRange) -> list[Path]:
        """Those of some files that may have rows of a range. There is at least one."""
        if ids.is_everyone:
            return files
        return [file for file in files if self._extent(file)[0].overlaps(ids)] or files[:1]

    def _last_rows(self, files: list[Path], ids: UserRange) -> pl.LazyFrame:
        """A fold that was interrupted has left some of them twice."""
        key = self.view.key
        rows = _scan(self._holding(files, ids)).filter(ids.holds(key))
        last = rows.join(self._newest(rows).lazy(), on=[key, EVENT_TIME, CREATED_TIME], how="semi")
        return last.unique(key).sort(key)

    def _add(self, rows: pl.LazyFrame, created: int) -> None:
        parts = (int(file.stem.partition("-")[2]) for file in self._folder.glob(f"{created:020}-*"))
        self._save(rows, self._folder / f"{created:020}-{max(parts, default=-1) + 1}.parquet")

    def _newest(self, rows: pl.LazyFrame) -> pl.DataFrame:
        """The key, stamps and digest of each entity's last row."""
        narrow = rows.select(*self._identity).collect().rechunk()
        if not (narrow[EVENT_TIME].is_sorted() and narrow[CREATED_TIME].is_sorted()):
            narrow = narrow.sort(EVENT_TIME, CREATED_TIME)  # Only after a backfill.
        return narrow.filter(narrow[self.view.key].is_last_distinct())

    def _save(self, rows: pl.LazyFrame, file: Path) -> None:
        with atomic(file) as draft:
            rows.sink_parquet(draft, compression="lz4", sync_on_close="data")


@lru_cache(maxsize=100_000)
def _extent(file: Path, key: str, version: int) -> tuple[UserRange, datetime]:
    """The range of a file's keys and its last event time, or more if its statistics do not tell."""
    metadata = pq.read_metadata(file)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    columns = [each.column(at) for each in groups for at in range(each.num_columns)]
    keys, times = (
        [c.statistics for c in columns if c.path_in_schema == name] for name in (key, EVENT_TIME)
    )
    if not (keys and times and all(each and each.has_min_max for each in (*keys, *times))):
        return EVERYONE, datetime.max.replace(tzinfo=UTC)
    low, high = min(each.min for each in keys), max(each.max for each in keys)
    return UserRange(low, f"{high}\0"), max(each.max for each in times)


def _created(file: Path) -> int:
    return int(file.name.partition("-")[0])


def _scan(files: list[Path], **options: Any) -> pl.LazyFrame:
    return pl.scan_parquet(files, glob=False, hive_partitioning=False, **options)
