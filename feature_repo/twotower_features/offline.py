"""Feast's offline store: a folder of Parquet files for each view, holding only what changed.

A row is true from its event time until the entity's next row, and of two rows with one event time
the later written wins, as in Feast. A removed entity gets a row of nulls. Every file is valid
without the others of its snapshot, so an interrupted write leaves nothing to repair.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache

import polars as pl

from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.data.dataset import TIME
from twotower_core.runtime.files import remove
from twotower_core.runtime.parquet import (
    bounds,
    for_each_file,
    read_footer,
    scan_parquet,
    schema_of,
)
from twotower_core.runtime.storage import Storage
from twotower_features.user_ranges import EVERYONE, UserRange
from twotower_features.views import CREATED_TIME, DIGEST, EVENT_TIME, View

_ROWS_FOLDED_AT_ONCE, _MARK_EVERY = 500_000, 1000


@dataclass(frozen=True)
class _Footer:
    """What is known of a file without its rows. Its statistics may overstate the last two."""

    columns: tuple[tuple[str, pl.DataType], ...]
    keys: UserRange
    last_time: datetime


@dataclass(frozen=True)
class OfflineTable:
    """One view's `<created>-<part>.parquet` files. Change them under the repository's lock."""

    folder: Storage
    view: View
    footers: dict[str, _Footer] = field(default_factory=dict)  # They hold while that lock does.

    def exists(self) -> bool:
        return bool(self._files())

    def conform(self) -> None:
        """Give all files the view's columns, as Feast requires. A new feature was null before."""
        if not self.exists():
            self._save(pl.LazyFrame(schema=self._schema), f"{0:020}-0.parquet")
        for file, footer in self._footers(self._files()).items():
            if footer.columns != tuple(self._schema.items()):
                kept = [name for name, dtype in footer.columns if self._schema.get(name) == dtype]
                outdated = pl.col(DIGEST) * 0  # Matches no row now, and leaves a removal null.
                self._save(
                    self._widened(self._scan([file]).select(kept).with_columns(outdated)), file
                )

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
            rows = self._scan(self._holding(files, ids), self._identity)
            newest = self._newest(rows.filter(pl.col(EVENT_TIME) <= time, ids.holds(key)))
            return newest.select(key, DIGEST).drop_nulls()

        return map(of, among)

    def latest(self, ids: UserRange) -> pl.LazyFrame:
        """The last row of some entities."""
        return self._last_rows(self._files(), ids)

    def as_of(self, ids: pl.Series, times: pl.Series, columns: Sequence[str]) -> pl.DataFrame:
        """The key and some columns of each entity's row at each time; null where it had none."""
        key, order = self.view.key, times.arg_sort()
        rows = self._scan(self._files()).filter(UserRange.of(ids.drop_nulls().unique()).holds(key))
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
        newer = [file for file, each in self._footers(files).items() if each.last_time > after]
        rows = self._scan(newer or files[:1])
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
                self._scan([file]).select(self.view.key).gather_every(_MARK_EVERY).collect()
                for file in old
            ]
            marks = pl.concat(keys).to_series()
            for ids in EVERYONE.cut(marks, len(marks) * _MARK_EVERY // _ROWS_FOLDED_AT_ONCE + 1):
                self._add(self._last_rows(old, ids), _created(old[0]))
            self._remove(old)

    def erase(self, entities: Sequence[str]) -> None:
        self.folder.remove_drafts()
        if self.folder.path:
            remove(self.folder.path.with_suffix(".draft"))  # Where format 1 left its drafts.
        self._delete(pl.col(self.view.key).is_in(entities))

    def discard_after(self, time: datetime) -> None:
        """Remove the snapshots that are stamped later than a time."""
        self._delete(pl.col(EVENT_TIME) > time)

    def drop(self) -> None:
        self.footers.clear()
        self.folder.clear()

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

    def _files(self) -> list[str]:
        return [name for name in self.folder.children() if name.endswith(".parquet")]

    def _scan(
        self, files: list[str], columns: Mapping[str, pl.DataType] | None = None
    ) -> pl.LazyFrame:
        return scan_parquet(self.folder, files, columns)

    def _widened(self, rows: pl.LazyFrame) -> pl.LazyFrame:
        return rows.match_to_schema(self._schema, missing_columns="insert")

    def _delete(self, unwanted: pl.Expr) -> None:
        """Remove some rows, and the files that have no others. The first file always stays."""
        for position, file in enumerate(self._files()):
            found = self._scan([file]).select(unwanted).collect().to_series()
            if position and found.all():
                self._remove([file])
            elif found.any():
                self._save(self._scan([file]).filter(~unwanted), file)

    def _footers(self, files: list[str]) -> dict[str, _Footer]:
        unread = [file for file in files if file not in self.footers]
        footers = for_each_file(self.folder, self._read_footer, unread)
        self.footers.update(zip(unread, footers, strict=True))
        return {file: self.footers[file] for file in files}

    def _read_footer(self, file: str) -> _Footer:
        footer = read_footer(self.folder, file)
        columns = _shared(tuple(schema_of(footer).items()))
        groups = [footer.row_group(at) for at in range(footer.num_row_groups)]
        keys, times = (
            [found for each in groups if (found := bounds(each, name))]
            for name in (self.view.key, EVENT_TIME)
        )
        if not (groups and len(keys) == len(times) == len(groups)):
            return _Footer(columns, EVERYONE, datetime.max.replace(tzinfo=UTC))
        low, high = min(low for low, _ in keys), max(high for _, high in keys)
        return _Footer(columns, UserRange(low, f"{high}\0"), max(last for _, last in times))

    def _holding(self, files: list[str], ids: UserRange) -> list[str]:
        """Those of some files that may have rows of a range. There is at least one."""
        if ids.is_everyone:
            return files
        footers = self._footers(files).items()
        return [file for file, each in footers if each.keys.overlaps(ids)] or files[:1]

    def _last_rows(self, files: list[str], ids: UserRange) -> pl.LazyFrame:
        """A fold that was interrupted has left some of them twice."""
        key = self.view.key
        rows = self._scan(self._holding(files, ids)).filter(ids.holds(key))
        last = rows.join(self._newest(rows).lazy(), on=[key, EVENT_TIME, CREATED_TIME], how="semi")
        return last.unique(key).sort(key)

    def _add(self, rows: pl.LazyFrame, created: int) -> None:
        own = (file for file in self._files() if _created(file) == created)
        parts = (int(file.removesuffix(".parquet").partition("-")[2]) for file in own)
        self._save(rows, f"{created:020}-{max(parts, default=-1) + 1}.parquet")

    def _newest(self, rows: pl.LazyFrame) -> pl.DataFrame:
        """The key, stamps and digest of each entity's last row."""
        narrow = rows.select(*self._identity).collect().rechunk()
        if not (narrow[EVENT_TIME].is_sorted() and narrow[CREATED_TIME].is_sorted()):
            narrow = narrow.sort(EVENT_TIME, CREATED_TIME)  # Only after a backfill.
        return narrow.filter(narrow[self.view.key].is_last_distinct())

    def _save(self, rows: pl.LazyFrame, file: str) -> None:
        self.footers.pop(file, None)
        with self.folder.writing(file) as draft:
            rows.sink_parquet(draft, compression="lz4")

    def _remove(self, files: list[str]) -> None:
        for file in files:
            self.footers.pop(file, None)
        self.folder.remove(files)


@dataclass(frozen=True)
class OfflineStore:
    """The tables of all views, for as long as the repository's lock is held."""

    folder: Storage
    _footers: dict[str, dict[str, _Footer]] = field(default_factory=dict)

    def table(self, view: View) -> OfflineTable:
        return OfflineTable(self.folder / view.name, view, self._footers.setdefault(view.name, {}))


@cache
def _shared(columns: tuple[tuple[str, pl.DataType], ...]) -> tuple[tuple[str, pl.DataType], ...]:
    """One object for the columns of thousands of files."""
    return columns


def _created(file: str) -> int:
    return int(file.partition("-")[0])
