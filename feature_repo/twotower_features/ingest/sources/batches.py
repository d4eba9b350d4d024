"""The one way to read a table of the spec, wherever it lives: as batches of rows."""

import re
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import polars as pl

from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.spec.tables import Events, Items, Source
from twotower_features.ingest.sources.complaints import format_errors
from twotower_features.ingest.sources.continuation import continued_by
from twotower_features.ingest.sources.databases import is_database_url, server_grids
from twotower_features.ingest.sources.delta import delta_grids, delta_version
from twotower_features.ingest.sources.files import find_files
from twotower_features.ingest.sources.formats import FileReader
from twotower_features.ingest.sources.frames import frame_grid
from twotower_features.ingest.sources.grid import Form, Grid
from twotower_features.ingest.sources.limits import check_columns
from twotower_features.ingest.sources.selection import select
from twotower_features.ingest.sources.variables import expand

# The keys that only some sources can use, with those.
_USED_BY: dict[str, tuple[str, set[Form]]] = {
    "sql": ("a database", {"database"}),
    "sheet": ("a workbook", {"workbook"}),
    "encoding": ("a text file", {"text", "json"}),
    "header": ("delimited text or a workbook", {"text", "workbook"}),
}
_NAMES_SHOWN = 10
_FILES_SAMPLED = 20
_AHEAD = 2  # Blocks of text that are parsed while the next is read.


@dataclass(frozen=True)
class Batch:
    origin: str  # The file or the database, for messages.
    header: list[str]  # Every column that it has, whether it was read or not.
    rows: pl.DataFrame  # The wanted columns that it has, with `ROW` and `FLAW`.
    is_sparse: bool  # It may leave out a column that is empty in all of its rows.
    continued_by: str | None  # A column of `rows` that a row repeats to continue the one above.


@dataclass(frozen=True)
class _Origin:
    name: str
    partitions: Mapping[str, str | None] = field(default_factory=dict)


@dataclass(frozen=True)
class BatchReader:
    folder: Path  # What paths are relative to.
    frames: Mapping[str, Any] = field(default_factory=dict)  # These stand in for files, by path.
    warnings: list[str] = field(default_factory=list)
    categories: Collection[str] = ()  # Columns of few values, whose text is read as categorical.
    skipped: Collection[str] = ()  # The names of files that were read before.

    def versions(self, source: Source) -> dict[str, str | None]:
        """What a source is read from, by name, each with a version or None if it tells of none."""
        name = without_credentials(source.path)
        if source.path in self.frames or is_database_url(path := _address(source)):
            return {name: None}
        listing = find_files(path, self.folder)
        if listing.delta_table:
            return {name: delta_version(listing.delta_table, name)}
        # A database's newest rows may be in a log beside its file.
        return {file.name: None if source.sql else file.version for file in listing.files}

    def read(
        self, key: str, source: Source, wanted: Collection[str], *, everything: bool = False
    ) -> Iterator[Batch]:
        """Those of the wanted columns that a source has, or `everything` under its own name.

        `key` is where the spec describes the source, and is empty if no spec does.
        """
        types = {name: pl.Categorical(pl.Categories.random()) for name in self.categories}

        def batch(origin: _Origin, grid: Grid, continues: str | None) -> Batch:
            header = [
                *grid.header,
                *(each for each in origin.partitions if each not in grid.header),
            ]
            names = [*(filter(None, header) if everything else wanted), *filter(None, [continues])]
            with format_errors(origin.name):
                rows = select(grid, origin.name, names, source.missing, origin.partitions, types)
            return Batch(origin.name, header, rows, grid.form in ("json", "database"), continues)

        grids = self._with_continuation(key, source, wanted, everything)
        pending: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(_AHEAD) as threads:
            for origin, grid, continues in grids:
                pending.append(threads.submit(batch, origin, grid, continues))
                while len(pending) > (_AHEAD if grid.form == "text" else 0):
                    yield pending.popleft().result()
            yield from (each.result() for each in pending)

    def _with_continuation(
        self, key: str, source: Source, wanted: Collection[str], everything: bool
    ) -> Iterator[tuple[_Origin, Grid, str | None]]:
        """The grids worth reading, each with the column that continues rows, once one is found."""
        sampled: set[str] = set()
        forms, continues = set(), None
        may_continue = everything or (isinstance(source, Events | Items) and not source.fill_down)
        for origin, grid in self._grids(key, source, wanted, everything):
            if not grid.header or (grid.is_empty and grid.form in forms):
                continue
            check_columns(len(grid.header), origin.name)
            forms.add(grid.form)
            if may_continue and not grid.is_empty and origin.name not in sampled:
                with format_errors(origin.name):
                    continues = continued_by(grid)
                sampled.add(origin.name)
                may_continue = not continues and len(sampled) < _FILES_SAMPLED
            self.warnings.extend(grid.warnings)
            yield origin, grid, continues
        if forms and source.path not in self.frames and not self.skipped:
            _refuse_unused_keys(key, source, forms)

    def _grids(
        self, key: str, source: Source, wanted: Collection[str], everything: bool
    ) -> Iterator[tuple[_Origin, Grid]]:
        name = without_credentials(source.path)
        if source.path in self.frames:
            yield _Origin(name), frame_grid(self.frames[source.path])
            return
        if is_database_url(path := _address(source)):
            yield from ((_Origin(name), grid) for grid in server_grids(path, name, source.sql))
            return
        listing = find_files(path, self.folder)
        if listing.delta_table:
            grids = delta_grids(listing.delta_table, name, None if everything else wanted)
            yield from ((_Origin(name), grid) for grid in grids)
            return
        unread = [file for file in listing.files if file.name not in self.skipped]
        files, count = FileReader(key, source, wanted, bool(self.skipped)), len(self.skipped)
        for file, grid in files.grids(replace(listing, files=unread)):
            count += 1
            yield _Origin(file.name, file.partitions), grid
        if others := files.passed_over:
            more = f" and {len(others) - _NAMES_SHOWN:,} more" if others[_NAMES_SHOWN:] else ""
            shown = ", ".join(others[:_NAMES_SHOWN]) + more
            if not count:
                raise InputError(f"{name} holds no table, only {shown}.")
            self.warnings.append(
                f"{name} has files that were passed over, as they are not such tables as the "
                f"others: {shown}. A file whose name starts with `_` is passed over in silence."
            )


def _address(source: Source) -> str:
    return re.sub(r"^(sqlite|duckdb):///([^?]*).*", r"\2", expand(source.path))


def _refuse_unused_keys(key: str, source: Source, forms: set[Form]) -> None:
    for name, (kind, users) in _USED_BY.items():
        if getattr(source, name) and not forms & users:
            path = without_credentials(source.path)
            raise InputError(f"`{key}.{name}` is for {kind}, and {path} is none. Remove it.")
