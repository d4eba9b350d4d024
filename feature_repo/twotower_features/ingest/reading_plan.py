"""Deciding what to read of a table, given what was read before."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Self

from twotower_core.data.clock import to_micros
from twotower_core.errors import TwotowerError
from twotower_features.ingest.assembly import Assembly
from twotower_features.ingest.expressions import is_volatile
from twotower_features.ingest.sections import keyed_joins
from twotower_features.ingest.source_files import SourceFile, SourceFiles, recipe_of
from twotower_features.ingest.sources.batches import Batch, BatchReader


@dataclass(frozen=True)
class ReadingPlan:
    assembly: Assembly
    sources: SourceFiles  # The files that there are now. Reading fills in those that are new.
    batches: Iterator[Batch] | None  # None if nothing has changed.
    unread: Collection[str]  # The origins that are not read again, or only in part.
    stale: Mapping[str, int]  # The origins whose stored rows give way to those that are read.
    since: int | None = None  # If set, only their rows from this time on do.

    @classmethod
    def of(
        cls, assembly: Assembly, known: SourceFiles, categories: Collection[str], *, quick: bool
    ) -> Self:
        """If it may be `quick`, a database is asked only for its new rows."""
        loader, key, source = assembly.loader, assembly.key, assembly.source
        reader = BatchReader(loader.folder, loader.frames, loader.rejects.warnings, categories)
        versions, joins = reader.versions(source), keyed_joins(key, source).values()
        joined = list(map(reader.versions, joins))
        recipe = recipe_of(source, loader.zone, joined)
        is_alike = recipe == known.recipe and not any(map(is_volatile, [source, *joins]))
        kept = (
            _unchanged(known, versions) if is_alike and all(all(j.values()) for j in joined) else {}
        )
        if kept and kept.keys() == known.files.keys() == versions.keys():
            return cls(assembly, known, None, known.origins, {})

        if assembly.spans_rows or known.has_continuations:
            kept = {}
        elif quick and is_alike and known.files.keys() == versions.keys():
            with suppress(TwotowerError):  # Not every dialect takes that query.
                if plan := cls._of_new_rows(assembly, known, reader):
                    return plan
        files = {name: kept.get(name) or SourceFile(version=at) for name, at in versions.items()}
        sources = SourceFiles(files=files, recipe=recipe, origins_given=known.origins_given)
        if kept:
            sources.notes, sources.joined = known.notes.model_copy(), dict(known.joined)
        unread = {origin for file in kept.values() for origin in file.origins}
        stale = {origin: number for origin, number in known.origins.items() if origin not in unread}
        batches = replace(reader, skipped=kept).read(key, source, assembly.to_read)
        return cls(assembly, sources, batches, unread, stale)

    def number(self, origin: str) -> int:
        """Note an origin among the sources, with the number that it had or one that none has."""
        sources = self.sources
        if origin not in (origins := sources.file_of(origin).origins):
            origins[origin] = self.stale.get(origin, sources.origins_given)
            sources.origins_given += 1
        return origins[origin]

    @classmethod
    def _of_new_rows(
        cls, assembly: Assembly, known: SourceFiles, reader: BatchReader
    ) -> Self | None:
        source = assembly.source
        if not source.sql or source.path in reader.frames:
            return None
        sources = known.model_copy(deep=True)
        file, *others = sources.files.values()
        if others or not (file.bookmark and file.times):
            return None
        narrowed = source.model_copy(update={"sql": file.bookmark.narrowed(source.sql)})
        batches, since = reader.read(assembly.key, narrowed, assembly.to_read), file.bookmark.since
        started = chain(list(islice(batches, 1)), batches)
        file.times = file.times.model_copy(update={"last": since, "last_of_any_kind": since})
        return cls(assembly, sources, started, known.origins, known.origins, since)


def _unchanged(known: SourceFiles, versions: dict[str, str | None]) -> dict[str, SourceFile]:
    now = to_micros(datetime.now(UTC))
    return {
        name: file
        for name, file in known.files.items()
        if file.version and file.version == versions.get(name) and (file.due or now) >= now
    }
