"""Reading what is new of a large table, a chunk of rows at a time."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from tempfile import TemporaryFile

import polars as pl

from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.spec.tables import Events
from twotower_features.ingest.loader import MissingColumnError
from twotower_features.ingest.new_rows import Bookmark
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.reading_plan import ReadingPlan
from twotower_features.ingest.rejects import FILE, ROW, IdTest, Rejects
from twotower_features.ingest.source_files import Times
from twotower_features.ingest.sources.batches import Batch
from twotower_features.ingest.tables.events import CLOCK_ERROR, IN_THE_FUTURE
from twotower_features.ingest.witnesses import EARLIER, Witnesses

CHUNK_ROWS = 1_000_000

# It gives the sound rows: `user`, `FILE`, `ROW` and more.
Cleaner = Callable[[RawTable], pl.DataFrame]


class MisreadError(Exception):
    """A chunk shows that earlier rows meant something else. The witnesses now show it too."""


@dataclass
class ChunkReader:
    """Carries out a plan. As it goes, it fills in the plan's `sources` and redraws `witnesses`."""

    plan: ReadingPlan
    witnesses: Witnesses
    clean: Cleaner
    is_erased: IdTest
    listed: Rejects  # It is given the rows that are set aside.
    may_start_over: bool = True  # By a `MisreadError`.

    def chunks(self) -> Iterator[pl.DataFrame]:
        """The sound rows of users who are not erased, with their `origin` and `row`."""
        if self.plan.batches is None:
            return
        with TemporaryFile() as postponed:
            count = 0
            for batches, is_only in self._gathered(self.plan.batches):
                if is_only and not self.plan.unread:  # It is the whole table.
                    self.witnesses = Witnesses()
                try:
                    yield self._read(batches, is_last_try=is_only)
                except InputError as error:  # Later rows may settle what these leave open.
                    if is_only or self._is_final(error, batches):
                        raise
                    pickle.dump(list(map(_without_categories, batches)), postponed)
                    count += 1
            postponed.seek(0)
            for _ in range(count):
                yield self._read(pickle.load(postponed), is_last_try=True)
        self._note_the_table()

    @property
    def _is_one_chunk(self) -> bool:
        return self.plan.assembly.spans_rows or self.plan.sources.has_continuations

    def _is_final(self, error: InputError, batches: list[Batch]) -> bool:
        """Whether a column is missing, and no later row can have it, as one of JSON may."""
        may_come = any(each.is_sparse for each in batches) and not self.plan.assembly.source.sql
        return isinstance(error, MissingColumnError) and not may_come

    def _gathered(self, batches: Iterable[Batch]) -> Iterator[tuple[list[Batch], bool]]:
        """The batches of each chunk, and whether it is the only one."""
        chunk: list[Batch] = []
        rows, is_first, joined = 0, True, self.plan.assembly.loader.join_tables
        for batch in batches:
            self.plan.sources.has_continuations |= bool(batch.continued_by)
            for start in range(0, batch.rows.height or 1, CHUNK_ROWS):
                part = replace(batch, rows=batch.rows.slice(start, CHUNK_ROWS))
                # Each chunk passes over the joined tables, so it is no smaller than they are.
                size = max([CHUNK_ROWS, *map(len, joined.values())])
                is_full = rows > size / 2 and rows + part.rows.height > 1.25 * size
                if is_full and not self._is_one_chunk:
                    yield chunk, False
                    chunk, rows, is_first = [], 0, False
                chunk.append(part)
                rows += part.rows.height
        if chunk:
            yield chunk, is_first

    def _read(self, batches: list[Batch], *, is_last_try: bool) -> pl.DataFrame:
        assembly, sources, since = self.plan.assembly, self.plan.sources, self.plan.since
        rejects, witnessed = Rejects(), [*batches, *self.witnesses.batches(batches[-1])]
        try:
            table = replace(assembly.loader, rejects=rejects).stack(
                assembly.key, assembly.source, witnessed
            )
            rows = self.clean(assembly.of(table))
        except InputError:
            self.listed.list_rows_of(rejects.entries if is_last_try else [])
            raise
        erased, is_misread = self.is_erased(rows["user"]), not self.witnesses.agree_with(rows)
        is_new = rows[FILE].cast(pl.String) != EARLIER if len(self.witnesses.rows) else None
        if len(rows) and not self._is_one_chunk and (since is None or is_misread):
            self.witnesses = self.witnesses.redrawn(table.raw, rows.filter(~erased))
        if is_misread and self.may_start_over:
            raise MisreadError
        if is_new is not None:
            rows, erased = rows.filter(is_new), erased.filter(is_new)

        numbers = {batch.origin: self.plan.number(batch.origin) for batch in batches}
        # The last chunk, with the witnesses of the others, speaks for the table as a whole.
        own = (each for each in rejects.warnings if f"{EARLIER} row " not in each)
        sources.notes.warnings = sources.note_warnings(own)
        if isinstance(assembly.source, Events):
            self._note_times(table, assembly.source, rejects, rows)
        if since is None:
            self._note_counts(rejects, rows, erased)
        else:  # Some were counted before, so the counts stay those of the last whole reading.
            faults = (each for each in rejects.notes().set_aside if each.fault)
            sources.notes.warnings += [f"Set aside from the newest events: {it}" for it in faults]

        rows = rows.filter(~erased) if erased.any() else rows
        if len(rows) and since is not None:
            rows = rows.filter(pl.col("time").dt.epoch("us") >= since)
        numbers = {origin: numbers[origin] for origin in rows[FILE].unique()}
        origin = pl.col(FILE).replace_strict(numbers, default=None, return_dtype=pl.UInt32)
        return rows.with_columns(origin=origin, row=ROW).drop(FILE, ROW)

    def _note_counts(self, rejects: Rejects, rows: pl.DataFrame, erased: pl.Series) -> None:
        counts = rows.select(FILE, erased=erased).group_by(FILE).agg(pl.len(), pl.sum("erased"))
        for origin, sound, gone in counts.rows():
            file = self.plan.sources.file_of(origin)
            file.rows, file.erased = file.rows + sound, file.erased + gone
        own = [replace(e, rows=e.rows.filter(pl.col(FILE) != EARLIER)) for e in rejects.entries]
        self.listed.list_rows_of(own)
        for entry in own:
            self.plan.sources.note_set_aside(entry)

    def _note_times(
        self, table: RawTable, events: Events, rejects: Rejects, rows: pl.DataFrame
    ) -> None:
        sources = self.plan.sources
        for own in rows.select(FILE, "time", "kind").partition_by(FILE) if len(rows) else ():
            file = sources.file_of(own[FILE][0])
            file.times = Times.joined([file.times, Times.of(own, table.zone)])
        for entry in (each for each in rejects.entries if each.reason == IN_THE_FUTURE):
            times = replace(table, raw=entry.rows).times_or_null(events.time).dt.epoch("us")
            due = int(times.to_numpy().min()) - CLOCK_ERROR
            for file in map(sources.file_of, entry.rows[FILE].unique()):
                file.due = min(file.due or due, due)
        if events.sql and len(sources.files) == 1:
            (file,) = sources.files.values()
            marks = filter(None, [file.bookmark, Bookmark.of(table, events)])
            file.bookmark = max(marks, key=lambda mark: mark.since, default=None)

    def _note_the_table(self) -> None:
        """Add what was found beside the chunks: in the folder, the spec and the joined tables."""
        assembly, sources = self.plan.assembly, self.plan.sources
        loader, notes = assembly.loader, sources.notes
        if not sources.origins:
            raise InputError(f"{without_credentials(assembly.source.path)} is empty.")
        found = loader.rejects.notes()
        notes.warnings = list(
            dict.fromkeys([*sources.note_warnings(found.warnings), *notes.warnings])
        )
        notes.set_aside = found.set_aside if loader.join_tables else notes.set_aside
        sources.joined |= {
            name: at for (key, name), at in loader.joined.items() if key == assembly.key
        }


def _without_categories(batch: Batch) -> Batch:
    coded = [name for name, dtype in batch.rows.schema.items() if isinstance(dtype, pl.Categorical)]
    return replace(batch, rows=batch.rows.cast(dict.fromkeys(coded, pl.String)))
