"""From a path in a spec to the files that it names, on this machine or in an object store."""

import glob
import lzma
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import fsspec

from twotower_core.errors import InputError, TwotowerError, suggestion
from twotower_core.redaction import without_credentials

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz"}
_TABLES = {".csv", ".tsv", ".parquet", ".pq", ".jsonl", ".ndjson", ".xlsx", *_COMPRESSIONS}
_NOT_DATA = (".", "_", "~$")  # Hidden files, Spark's markers and Excel's locks.


@dataclass(frozen=True)
class File:
    name: str  # For messages: short, and without credentials.
    system: fsspec.AbstractFileSystem
    path: str

    @property
    def partitions(self) -> dict[str, str]:
        """The columns that folder names such as `city=muscat/` stand for."""
        return dict(re.findall(r"([^/=]+)=([^/]*)/", self.name))

    def read(self) -> bytes:
        compression = _COMPRESSIONS.get(PurePosixPath(self.path).suffix.lower())
        with _explained(self.name), self.system.open(self.path, compression=compression) as file:
            content: bytes = file.read()
        return content


def find_files(path: str, folder: Path) -> list[File]:
    """The file at a path, the tables in a folder, or what a glob matches, in order of name."""
    name = without_credentials(path)
    with _explained(name):
        if "://" in path:
            system, root = fsspec.url_to_fs(path, use_listings_cache=False)
            matches = [root] if system.exists(root) else system.glob(root)
            prefix = ""
        else:
            system, local = fsspec.filesystem("file"), Path(path).expanduser()
            found = glob.glob(str(local), root_dir=folder, recursive=True)  # noqa: PTH207
            matches = [str((folder / match).absolute()) for match in found]
            if (folder / local).exists():
                matches = [str((folder / local).absolute())]
            prefix = f"{folder.absolute()}/"
        paths = sorted({each for match in matches for each in _tables_at(system, match)})
    if matches and not paths:
        raise InputError(f"{name} holds no CSV, TSV, Parquet, JSON Lines or xlsx file.")
    if not paths:
        hint = ""
        if prefix:
            beside = (each.name for each in (folder / path).parent.glob("*"))
            hint = suggestion(Path(path).name, beside) or f" Paths are relative to {folder}."
        raise InputError(f"There is no file at {name}.{hint}")
    return [File(without_credentials(each.removeprefix(prefix)), system, each) for each in paths]


def _tables_at(system: fsspec.AbstractFileSystem, path: str) -> list[str]:
    if not system.isdir(path):
        return [] if PurePosixPath(path).name.startswith(("~$", "_SUCCESS")) else [path]
    inside = {each: PurePosixPath(each[len(path) :]) for each in system.find(path)}
    visible = {
        each: name.suffix.lower()
        for each, name in inside.items()
        if not any(part.startswith(_NOT_DATA) for part in name.parts)
    }
    # A note or a manifest may lie beside the tables, so these names count only on their own.
    return [each for each, suffix in visible.items() if suffix in _TABLES] or [
        each for each, suffix in visible.items() if suffix in ("", ".txt", ".json")
    ]


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise InputError(f"Cannot read {name}: {error}. S3 needs the `s3` extra.") from None
    except (OSError, ValueError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"Cannot read {name}: {error}") from None
    except Exception as error:  # Each store's client has exceptions of its own.
        raise TwotowerError(f"Cannot read {name}: {error}") from None
