"""Which reader a file gets. That is told by its content, whatever its name."""

import zipfile
from collections.abc import Collection, Generator, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem

from twotower_core.errors import InputError
from twotower_core.spec.tables import Source
from twotower_features.ingest.sources import columnar, databases
from twotower_features.ingest.sources.complaints import format_errors
from twotower_features.ingest.sources.delimited import delimited_grids
from twotower_features.ingest.sources.files import File, Listing, listing_of
from twotower_features.ingest.sources.grid import Grid
from twotower_features.ingest.sources.headers import count_named
from twotower_features.ingest.sources.json_records import is_json, json_grids
from twotower_features.ingest.sources.limits import check_inflation
from twotower_features.ingest.sources.text import decoded, whole_lines
from twotower_features.ingest.sources.unpacking import Content, unpacked
from twotower_features.ingest.sources.workbooks import workbook_grid

_COLUMNAR = {
    b"PAR1": columnar.parquet_grids,
    b"ARROW1\0": columnar.arrow_grids,
    b"ORC\x11": columnar.orc_grids,
    b"ORC\n": columnar.orc_grids,
    b"Obj\x01": columnar.avro_grids,
}
_ZIP, _OLD_WORKBOOK = (b"PK\x03\x04", b"PK\x05\x06"), b"\xd0\xcf\x11\xe0"
_WORKBOOK_PARTS = {"[Content_Types].xml", "mimetype"}
_NO_TABLES = {
    b"%PDF-": "a PDF document",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"Rar!\x1a": "a RAR archive",
    b"\x80\x04\x95": "a pickle",
    b"\x80\x05\x95": "a pickle",
    b"PGDMP": "a dump of PostgreSQL",
    b"<?xml": "XML",
    b"<!DOCTYPE": "a web page",
    b"<html": "a web page",
}
_DEEPEST_ARCHIVE = 2


@dataclass(frozen=True)
class FileReader:
    """Reads the files of one table in the spec."""

    key: str  # Where the spec describes the table, or empty for a file that no spec does.
    source: Source
    wanted: Collection[str]
    has_table: bool = False  # Some file that is not read now is a table.
    passed_over: list[str] = field(default_factory=list)  # The files that proved to be no tables.

    def grids(self, listing: Listing, depth: int = 0) -> Iterator[tuple[File, Grid]]:
        notes, has_table = [], self.has_table
        for file in listing.files:
            grids = self._of_file(file, depth)
            if (first := next(grids, None)) is None:
                continue
            if file.may_be_a_note and not self._has_columns(*first):
                grids.close()
                notes.append(file)
            else:
                has_table = True
                yield from chain([first], grids)
        if notes and not (has_table or depth):  # So that its columns are reported.
            yield from self._of_file(notes.pop(0), depth)
        self.passed_over.extend([*listing.passed_over, *(file.name for file in notes)])

    def _has_columns(self, file: File, grid: Grid) -> bool:
        found = count_named([*grid.header, *file.partitions], self.wanted)
        return found >= min(2, len(self.wanted))

    def _of_file(self, file: File, depth: int) -> Generator[tuple[File, Grid]]:
        with format_errors(file.name), unpacked(file) as content:
            head = content.stream.peek()
            is_zip, is_tar = head.startswith(_ZIP), head[257:262] == b"ustar"
            if not (is_zip or is_tar):
                yield from ((file, grid) for grid in self._of_table(content, file.name))
                return
            with content.on_disk() as path:
                if is_zip and _is_workbook(path, file.name):
                    yield file, workbook_grid(path, file.name, self.source, self.wanted)
                elif depth < _DEEPEST_ARCHIVE:
                    yield from self._of_archive(path, file.name, is_zip, depth)
                else:
                    raise InputError(f"{file.name} is an archive inside others. Unpack it first.")

    def _of_archive(
        self, path: Path, name: str, is_zip: bool, depth: int
    ) -> Iterator[tuple[File, Grid]]:
        with path.open("rb") as stream:
            system = (ZipFileSystem if is_zip else TarFileSystem)(stream, skip_instance_cache=True)
            members = system.find("")
            visible = [each for each in members if not each.startswith("__MACOSX")]
            inside = {} if len(visible) == 1 else {each: each for each in members}
            listing = listing_of(system, () if inside else visible, inside)
            files = [replace(each, name=f"{name}/{each.name}") for each in listing.files]
            others = [f"{name}/{each}" for each in listing.passed_over]
            yield from self.grids(Listing(files, others), depth + 1)

    def _of_table(self, content: Content, name: str) -> Iterator[Grid]:
        head, source = content.stream.peek(), self.source
        for start, kind in _NO_TABLES.items():
            if head.startswith(start):
                raise InputError(f"{name} is {kind}. Export the table as CSV or Parquet.")
        read = next((each for start, each in _COLUMNAR.items() if head.startswith(start)), None)
        is_sqlite, is_duckdb = head.startswith(b"SQLite format 3\0"), head[8:12] == b"DUCK"
        if read or is_sqlite or is_duckdb or head.startswith(_OLD_WORKBOOK):
            with content.on_disk() as path:
                if read:
                    yield from read(path)
                elif is_sqlite or is_duckdb:
                    query = databases.sqlite_grids if is_sqlite else databases.duckdb_grids
                    yield from query(path, name, source.sql)
                else:
                    yield workbook_grid(path, name, source, self.wanted)
            return
        blocks = decoded(content.stream, source.encoding, name, self.key)
        first = next(blocks)
        blocks = chain([first], blocks)
        if is_json(first):
            yield from json_grids(blocks, name, self.wanted)
        else:
            yield from delimited_grids(whole_lines(blocks, name), name, self.wanted, source.header)


def _is_workbook(path: Path, name: str) -> bool:
    with zipfile.ZipFile(path) as archive:
        size = sum(each.file_size for each in archive.infolist())
        check_inflation(path.stat().st_size, size, name)
        return bool(_WORKBOOK_PARTS & set(archive.namelist()))
