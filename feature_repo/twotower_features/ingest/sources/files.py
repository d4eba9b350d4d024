"""From a path to the files that it names, on this machine or in an object store."""

import glob
import re
from collections import ChainMap
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from twotower_core.errors import InputError, suggestion
from twotower_core.redaction import without_credentials
from twotower_features.ingest.sources.complaints import store_errors

# The endings of tables, and of what may as well be a note or a manifest beside them.
_TABLE = re.compile(
    r"\.(csv|tsv|psv|parquet|pq|jsonl|ndjson|xls[xmb]?|ods|orc|avro|arrow|feather)$"
)
_MAYBE_TABLE = re.compile(r"(^[^.]*|\.(txt|dat|tab|json|geojson|zip|tar|tgz|\d+))$")
_PACKED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4)$")
_NOT_DATA = (".", "_", "~$")  # Hidden files, Spark's markers and Excel's locks.
_LEFT_BY_WRITERS = re.compile(r"/_temporary/|/(~\$|_SUCCESS)[^/]*$")
_STAMP = re.compile(r"(?i)etag|generation|mtime|created|last_?modified")
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_DELTA_LOG = "_delta_log"
_IN_DELTA_LOG = re.compile(f"/?{_DELTA_LOG}/")
_OTHER_LAKEHOUSES = {"Iceberg": r"(^|/)metadata/[^/]*\.metadata\.json", "Hudi": r"(^|/)\.hoodie/"}


@dataclass(frozen=True)
class File:
    name: str  # For messages: short, and without credentials.
    system: fsspec.AbstractFileSystem
    path: str
    may_be_a_note: bool = False  # It lies in a folder, and its name does not say what it is.
    version: str | None = None  # It changes whenever the content does, if the store tells that.

    @property
    def partitions(self) -> dict[str, str | None]:
        """The columns that folder names such as `city=New%20York/` stand for."""
        found = re.findall(r"([^/=]+)=([^/]*)/", self.name)
        return {
            unquote(key): None if value == _HIVE_NULL else unquote(value) for key, value in found
        }

    @property
    def local_path(self) -> Path | None:
        return Path(self.path) if isinstance(self.system, LocalFileSystem) else None


@dataclass(frozen=True)
class Listing:
    """What a path holds: files in order of name, or one Delta table."""

    files: list[File] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)  # The names of files that are no tables.
    delta_table: str | None = None


def find_files(path: str, folder: Path) -> Listing:
    """The file at a path, the files in a folder, or what a glob matches."""
    name = without_credentials(path)
    with store_errors(name):
        if "://" in path:
            system, root = fsspec.url_to_fs(path, use_listings_cache=False)
            prefix, matches = "", _at(system, root) or system.glob(root, detail=True)
        else:
            system, local = LocalFileSystem(), Path(path).expanduser()
            root, prefix = str((folder / local).absolute()), f"{folder.absolute()}/"
            found = glob.iglob(str(local), root_dir=folder, recursive=True)  # noqa: PTH207
            matches = _at(system, root) or {
                each: info
                for match in found
                for each, info in _at(system, str((folder / match).absolute())).items()
            }
        if not matches:
            beside = (each.name for each in (folder / path).parent.glob("*"))
            hint = suggestion(Path(path).name, beside) or f" Paths are relative to {folder}."
            raise InputError(f"There is no file at {name}.{hint if prefix else ''}")
        folders = [each for each, info in matches.items() if info["type"] == "directory"]
        below = {top: system.find(top, detail=True) for top in folders}
        inside = {each: each[len(top) :] for top in folders for each in below[top]}
        if folders == [root] and any(map(_IN_DELTA_LOG.match, inside.values())):
            return Listing(delta_table=path if "://" in path else root)
        named = [each for each in matches if each not in folders]
        _refuse_lakehouses(system, name, root, [*inside, *named], is_one_file=named == [root])
    named = [each for each in named if each == root or not _LEFT_BY_WRITERS.search(each)]
    listing, details = listing_of(system, named, inside, prefix), ChainMap(matches, *below.values())
    files = [replace(file, version=_version(details[file.path])) for file in listing.files]
    return replace(listing, files=files)


def listing_of(
    system: fsspec.AbstractFileSystem,
    named: Iterable[str],
    inside: dict[str, str],
    prefix: str = "",
) -> Listing:
    """The files that were named, and the tables among those inside a folder or an archive.

    `inside` gives each path from the top of its folder.
    """
    is_note: dict[str, bool | None] = {
        path: _may_be_a_note(PurePosixPath(below).name.lower())
        for path, below in inside.items()
        if not any(part.startswith(_NOT_DATA) for part in PurePosixPath(below).parts)
    }
    is_note |= dict.fromkeys(named, False)
    listing = Listing()
    for path, note in sorted(is_note.items()):
        shown = without_credentials(path.removeprefix(prefix))
        if note is None:
            listing.passed_over.append(shown)
        else:
            listing.files.append(File(shown, system, path, note))
    return listing


def _version(details: dict[str, Any]) -> str | None:
    """On a disk, `created` is the last change of any kind, which no copy can set back."""
    stamps = [details[key] for key in details if _STAMP.fullmatch(key) and details[key]]
    return " ".join(map(str, [details["size"], *sorted(map(str, stamps))])) if stamps else None


def _at(system: fsspec.AbstractFileSystem, path: str) -> dict[str, Any]:
    """The path with its details, if it exists. fsspec's `exists` would take an outage for no."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return {path: system.info(path)}
    return {}


def _may_be_a_note(name: str) -> bool | None:
    """False for a table's name, and None for one that no table has, such as `orders.csv.bak`."""
    name = _PACKED.sub("", name)
    return False if _TABLE.search(name) else True if _MAYBE_TABLE.search(name) else None


def _refuse_lakehouses(
    system: fsspec.AbstractFileSystem, name: str, root: str, paths: list[str], *, is_one_file: bool
) -> None:
    """The data files of such a table hold rows that its log says are deleted."""
    if not is_one_file and any(each.endswith((".parquet", ".orc", ".avro")) for each in paths):
        top = re.split(r"/[^/]*[*?=]", root)[0]  # Above any glob or partition.
        top = re.sub("/data/?$", "", top)
        for marker in (_DELTA_LOG, "metadata", ".hoodie") if top != root else ():
            with suppress(FileNotFoundError, PermissionError):
                paths = [*paths, *system.ls(f"{top}/{marker}", detail=False)]
    if any(f"/{_DELTA_LOG}/" in each for each in paths):
        raise InputError(
            f"{name} has files of a Delta table, which still hold its deleted rows. Name the "
            f"table's own folder, the one with `{_DELTA_LOG}`, and choose rows with `where`."
        )
    for kind, marker in _OTHER_LAKEHOUSES.items():
        if any(re.search(marker, each) for each in paths):
            raise InputError(
                f"{name} is an Apache {kind} table, whose files still hold its deleted rows. "
                "Read it with `sql` through your query engine's URL, or export it as Parquet."
            )
