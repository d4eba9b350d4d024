"""The one way to read a table of the spec, wherever it lives: as batches of rows."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import polars as pl

from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.spec.tables import Events, Items, Source
from twotower_features.ingest.sources.complaints import format_errors
from twotower_features.ingest.sources.continuation import continued_by
from twotower_features.ingest.sources.databases import is_database_url, server_grids
from twotower_features.ingest.sources.delta import delta_grids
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


@dataclass(frozen=True)
class Batch:
    origin: str  # The file or the database, for messages.
    header: list[str]  # Every column that it has, whether it was read or not.
    rows: pl.DataFrame  # The wanted columns that it has, with `ROW` and `FLAW`.
    is_sparse: bool  # It may leave out a column that is empty in all of its rows.
    continued_by: str | None  # A column of `rows` that a row repeats to continue the one above.


@dataclass(frozen=True)
class BatchReader:
    folder: Path  # What paths are relative to.
    frames: Mapping[str, Any] = field(default_factory=dict)  # These stand in for files, by path.
    warnings: list[str] = field(default_factory=list)
    categories: Collection[str] = ()  # Columns of few values, whose text is read as categorical.

    def read(
        self, key: str, source: Source, wanted: Collection[str], *, everything: bool = False
    ) -> Iterator[Batch]:
        """Those of the wanted columns that a source has, or `everything` under its own name.

        `key` is where the spec describes the source, and is empty if no spec does.
        """
        sampled: set[str] = set()
        forms, continues = set(), None
        may_continue = everything or (isinstance(source, Events | Items) and not source.fill_down)
        for name, partitions, grid in self._grids(key, source, wanted, everything):
            is_empty = isinstance(grid.rows, pl.Series) and grid.rows.is_empty()
            if not grid.header or (is_empty and grid.form in forms):
                continue
            check_columns(len(grid.header), name)
            forms.add(grid.form)
            header = [*grid.header, *(each for each in partitions if each not in grid.header)]
            names = list(filter(None, header) if everything else wanted)
            with format_errors(name):
                if may_continue and name not in sampled:
                    continues = continued_by(grid)
                    may_continue = not continues and len(sampled) < _FILES_SAMPLED - 1
                extra = [continues] if continues else []
                rows = select(
                    grid, name, [*names, *extra], source.missing, partitions, self.categories
                )
            if rows.height:
                sampled.add(name)
            self.warnings.extend(grid.warnings)
            yield Batch(name, header, rows, grid.form in ("json", "database"), continues)
        if forms and source.path not in self.frames:
            _refuse_unused_keys(key, source, forms)

    def _grids(
        self, key: str, source: Source, wanted: Collection[str], everything: bool
    ) -> Iterator[tuple[str, Mapping[str, str | None], Grid]]:
        name = without_credentials(source.path)
        if source.path in self.frames:
            yield name, {}, frame_grid(self.frames[source.path])
            return
        path = re.sub(r"^(sqlite|duckdb):///([^?]*).*", r"\2", expand(source.path))
        if is_database_url(path):
            yield from ((name, {}, grid) for grid in server_grids(path, name, source.sql))
            return
        listing = find_files(path, self.folder)
        if listing.delta_table:
            grids = delta_grids(listing.delta_table, name, None if everything else wanted)
            yield from ((name, {}, grid) for grid in grids)
            return
        files, count = FileReader(key, source, wanted), 0
        for file, grid in files.grids(listing):
            count += 1
            yield file.name, file.partitions, grid
        if others := files.passed_over:
            more = f" and {len(others) - _NAMES_SHOWN:,} more" if others[_NAMES_SHOWN:] else ""
            shown = ", ".join(others[:_NAMES_SHOWN]) + more
            if not count:
                raise InputError(f"{name} holds no table, only {shown}.")
            self.warnings.append(
                f"{name} has files that were passed over, as they are not such tables as the "
                f"others: {shown}. A file whose name starts with `_` is passed over in silence."
            )


def _refuse_unused_keys(key: str, source: Source, forms: set[Form]) -> None:
    for name, (kind, users) in _USED_BY.items():
        if getattr(source, name) and not forms & users:
            path = without_credentials(source.path)
            raise InputError(f"`{key}.{name}` is for {kind}, and {path} is none. Remove it.")
