"""Reading what is new of a large table, a chunk of rows at a time."""

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from itertools import chain, islice
from pathlib import PurePosixPath
from tempfile import TemporaryFile

import polars as pl

from twotower_core.data.clock import to_micros
from twotower_core.errors import InputError, TwotowerError
from twotower_core.redaction import without_credentials
from twotower_core.spec.tables import Events
from twotower_features.ingest.assembly import Assembly
from twotower_features.ingest.expressions import is_volatile
from twotower_features.ingest.loader import MissingColumnError
from twotower_features.ingest.new_rows import Bookmark
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE, ROW, Count, IdTest, Notes, Rejects, summed
from twotower_features.ingest.sections import keyed_joins
from twotower_features.ingest.source_files import SourceFile, SourceFiles, Times, recipe_of
from twotower_features.ingest.sources.batches import Batch, BatchReader
from twotower_features.ingest.tables.events import CLOCK_ERROR, IN_THE_FUTURE
from twotower_features.ingest.witnesses import EARLIER, Witnesses
from twotower_features.time_precision import Precision

CHUNK_ROWS = 1_000_000

_WARNINGS_OF_A_FILE = 20


@dataclass
class ChunkReader:
    """One reading of a table. Call `start`, and then take all its `chunks`."""

    assembly: Assembly
    clean: Callable[
        [RawTable], pl.DataFrame
    ]  # Gives the sound rows, with `user`, `FILE` and `ROW`.
    is_erased: IdTest
    listed: Rejects  # It is given the rows that are set aside.
    categories: Collection[str] = ()

    sources: SourceFiles = field(init=False)  # The files as they are once the chunks are taken.
    witnesses: Witnesses = field(init=False)
    stale: list[int] = field(init=False)  # The origins whose stored rows give way to the chunks'.
    since: int | None = None  # If set, only their rows from this time on do.
    unread: list[str] = field(init=False)  # The origins of the rows that stay.
    _batches: Iterator[Batch] | None = None
    _now: int = field(default_factory=lambda: to_micros(datetime.now(UTC)))

    def start(self, known: SourceFiles, witnesses: Witnesses, *, quick: bool) -> None:
        """Decide what to read. If it may be `quick`, a database is asked only for its new rows."""
        loader, key, source = self.assembly.loader, self.assembly.key, self.assembly.source
        reader = BatchReader(loader.folder, loader.frames, loader.rejects.warnings, self.categories)
        versions = reader.versions(source)
        joined = keyed_joins(key, source).values()
        joins = list(map(reader.versions, joined))
        recipe = recipe_of(source, loader.zone, joins)
        is_alike = recipe == known.recipe and not any(map(is_volatile, [source, *joined]))
        kept = {}
        if is_alike and all(all(join.values()) for join in joins):
            kept = {
                name: file
                for name, file in known.files.items()
                if self._is(file, versions.get(name))
            }
        is_whole = self._spans_rows or known.has_continuations
        if kept and kept.keys() == known.files.keys() == versions.keys():
            self.sources = known
        else:
            kept = {} if is_whole else kept
            files = {
                name: kept.get(name) or SourceFile(version=at) for name, at in versions.items()
            }
            self.sources = SourceFiles(
                files=files, recipe=recipe, origins_given=known.origins_given
            )
            if kept:
                self.sources.notes, self.sources.joined = known.notes.model_copy(), {**known.joined}
            if quick and is_alike and not is_whole and known.files.keys() == versions.keys():
                self._ask_for_new_rows(reader, known)
            if self._batches is None:
                self._batches = replace(reader, skipped=kept).read(
                    key, source, self.assembly.to_read
                )
        self.unread = [origin for file in kept.values() for origin in file.origins]
        self.stale = [
            at
            for name, file in known.files.items()
            if name not in kept
            for at in file.origins.values()
        ]
        self.unread += [] if self.since is None else known.origins
        self.witnesses = witnesses.only_from(self.unread)

    def chunks(self) -> Iterator[pl.DataFrame]:
        """The sound rows of users who are not erased, with their `origin` and `row`."""
        if self._batches is None:
            return
        loader, key = self.assembly.loader, self.assembly.key
        chunks = self._gathered(self._batches)
        with TemporaryFile() as postponed:
            count = 0
            for batches, is_only in chunks:
                try:
                    yield self._read(batches, is_final=is_only)
                except InputError as error:  # Later rows may settle what these leave open.
                    if is_only or isinstance(error, MissingColumnError):
                        raise
                    pickle.dump(list(map(_without_categories, batches)), postponed)
                    count += 1
            postponed.seek(0)
            for _ in range(count):
                yield self._read(pickle.load(postponed), is_final=True)
        if not self.sources.origins and not self.unread:
            raise InputError(f"{without_credentials(self.assembly.source.path)} is empty.")
        beside, own = loader.rejects.notes(), self.sources.notes
        warnings = list(dict.fromkeys([*self._filed(beside.warnings), *own.warnings]))
        self.sources.notes = Notes(
            set_aside=(beside if loader.join_tables else own).set_aside, warnings=warnings
        )
        self.sources.joined |= {name: at for (of, name), at in loader.joined.items() if of == key}

    @property
    def _spans_rows(self) -> bool:
        """Whether a row is read with the help of others, so that the table is one chunk."""
        windows = any(each.spans_rows for each in self.assembly.expressions)
        return windows or bool(self.assembly.source.fill_down)

    def _is(self, file: SourceFile, version: str | None) -> bool:
        """Whether a file as it was read stands for a version of it."""
        return (
            bool(version) and file.version == version and not (file.due and file.due <= self._now)
        )

    def _ask_for_new_rows(self, reader: BatchReader, known: SourceFiles) -> None:
        key, source = self.assembly.key, self.assembly.source
        (name, file), *others = known.files.items()
        if others or not (file.bookmark and source.sql) or source.path in reader.frames:
            return
        narrowed = source.model_copy(update={"sql": file.bookmark.narrowed(source.sql)})
        batches = reader.read(key, narrowed, self.assembly.to_read)
        with suppress(TwotowerError):  # Not every dialect takes the query. The whole one may do.
            self._batches = chain(list(islice(batches, 1)), batches)
            self.since, self.sources.files[name] = file.bookmark.since, file.model_copy(deep=True)
            ends = dict.fromkeys(("last", "last_of_any_kind"), self.since)
            self.sources.files[name].times = file.times and file.times.model_copy(update=ends)

    def _gathered(self, batches: Iterable[Batch]) -> Iterator[tuple[list[Batch], bool]]:
        """The batches of each chunk, and whether it is the only one."""
        chunk: list[Batch] = []
        rows, is_first = 0, True
        for batch in batches:
            self.sources.has_continuations |= bool(batch.continued_by)
            is_whole = self._spans_rows or self.sources.has_continuations
            for start in range(0, batch.rows.height or 1, CHUNK_ROWS):
                part = replace(batch, rows=batch.rows.slice(start, CHUNK_ROWS))
                # Each chunk passes over the joined tables, so it is no smaller than they are.
                most = max([CHUNK_ROWS, *map(len, self.assembly.loader.join_tables.values())])
                if 2 * rows > most and rows + part.rows.height > most * 5 // 4 and not is_whole:
                    yield chunk, False
                    chunk, rows, is_first = [], 0, False
                chunk.append(part)
                rows += part.rows.height
        if chunk:
            yield chunk, is_first

    def _read(self, batches: list[Batch], *, is_final: bool) -> pl.DataFrame:
        key, source, rejects = self.assembly.key, self.assembly.source, Rejects()
        loader = replace(self.assembly.loader, rejects=rejects)
        try:
            table = loader.stack(key, source, [*batches, *self.witnesses.batches(batches[-1])])
            rows = self.clean(self.assembly.of(table))
        except InputError:
            self.listed.list_rows_of(rejects.entries if is_final else [])
            raise
        rows = rows.filter(pl.col(FILE) != EARLIER) if len(self.witnesses.rows) else rows
        for origin in dict.fromkeys(batch.origin for batch in batches):
            if origin not in (file := self._file_of(origin)).origins:
                file.origins[origin] = self.sources.origins_given
                self.sources.origins_given += 1
        erased = self.is_erased(rows["user"])
        self._note(table, rejects, rows, erased)
        rows = rows.filter(~erased) if erased.any() else rows
        if self.since is not None and len(rows):
            rows = rows.filter(pl.col("time").dt.epoch("us") >= self.since)
        elif len(rows) and not (self._spans_rows or self.sources.has_continuations):
            self.witnesses = self.witnesses.redrawn(table.raw, rows)
        origins = {name: self._file_of(name).origins[name] for name in rows[FILE].unique()}
        number = pl.col(FILE).replace_strict(origins, default=None, return_dtype=pl.UInt32)
        return rows.with_columns(origin=number, row=ROW).drop(FILE, ROW)

    def _note(
        self, table: RawTable, rejects: Rejects, rows: pl.DataFrame, erased: pl.Series
    ) -> None:
        """Add what a chunk held to the records of its files."""
        source = self.assembly.source
        self.sources.notes.warnings = self._filed(rejects.warnings)
        if isinstance(source, Events):
            self._note_times(table, source, rejects, rows)
        if self.since is not None:  # The counts stay those of the last whole reading.
            return
        by_file = rows.select(FILE, erased=erased).group_by(FILE).agg(pl.len(), pl.sum("erased"))
        for origin, sound, gone in by_file.rows():
            file = self._file_of(origin)
            file.rows, file.erased = file.rows + sound, file.erased + gone
        for entry in rejects.entries:
            own = entry.rows.filter(pl.col(FILE) != EARLIER)
            self.listed.list_rows_of([replace(entry, rows=own)])
            for at, (origin, count) in enumerate(
                own.group_by(FILE, maintain_order=True).len().rows()
            ):
                fault = entry.fault and ("" if at else entry.fault)
                found = Count(table=entry.table, reason=entry.reason, rows=count, fault=fault)
                notes = self._file_of(origin).notes
                notes.set_aside = summed([*notes.set_aside, found])

    def _note_times(
        self, table: RawTable, events: Events, rejects: Rejects, rows: pl.DataFrame
    ) -> None:
        narrow = rows.select(FILE, "time", "kind").partition_by(FILE) if len(rows) else []
        for own in narrow:
            time = pl.col("time").dt.epoch("us")
            weighted = time.filter(pl.col("kind").is_not_null())
            ends = own.select(
                first=weighted.min(), last=weighted.max(), last_of_any_kind=time.max()
            )
            unit = Precision.of(own["time"], table.zone).unit
            file = self._file_of(own[FILE][0])
            file.times = Times.joined(
                [file.times, Times(**ends.row(0, named=True), precision=unit)]
            )
        for entry in (each for each in rejects.entries if each.reason == IN_THE_FUTURE):
            times = replace(table, raw=entry.rows).times_or_null(events.time).dt.epoch("us")
            due = int(times.to_numpy().min()) - CLOCK_ERROR // timedelta(microseconds=1)
            for file in map(self._file_of, entry.rows[FILE].unique()):
                file.due = min(file.due or due, due)
        if events.sql and len(self.sources.files) == 1 and events.time not in events.compute:
            (file,) = self.sources.files.values()
            marks = filter(None, [file.bookmark, Bookmark.of(table, events, self._now)])
            file.bookmark = max(marks, key=lambda mark: mark.since, default=None)

    def _filed(self, warnings: Iterable[str]) -> list[str]:
        """Give each file the warnings that cite it, and return those about the whole table."""
        general = []
        for warning in dict.fromkeys(warnings):
            cited = (name for name in self.sources.origins if f"{name} row " in warning)
            if origin := next(cited, None):
                notes = self._file_of(origin).notes
                notes.warnings = [*notes.warnings, warning][-_WARNINGS_OF_A_FILE:]
            elif f"{EARLIER} row " not in warning:
                general.append(warning)
        return general

    def _file_of(self, origin: str) -> SourceFile:
        """The record of a file, or of the archive that it is in."""
        files = self.sources.files
        names = (origin, *map(str, PurePosixPath(origin).parents))
        known = next((name for name in names if name in files), origin)
        return files.setdefault(known, SourceFile(version=None))  # It came during the reading.


def _without_categories(batch: Batch) -> Batch:
    coded = [name for name, dtype in batch.rows.schema.items() if isinstance(dtype, pl.Categorical)]
    return replace(batch, rows=batch.rows.cast(dict.fromkeys(coded, pl.String)))
