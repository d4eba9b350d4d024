"""A folder that is on this machine, on a shared mount or in an object store.

Asked to make a folder, an object store's client looks for the bucket and, if it may not, tries to
create it. Object stores have no folders, so here they are never asked.
"""

import json
import os
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, BinaryIO, Self

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from twotower_core.errors import TwotowerError
from twotower_core.redaction import without_credentials
from twotower_core.runtime.files import DRAFT_PREFIX, atomic, remove_drafts
from twotower_core.runtime.locks import check_leases

_OBJECT_STORES = {"s3", "gs", "abfs"}
_CONTENTS = ".contents"  # The names of an uploaded folder's files. It is written last.

_SILENCE_S, _ATTEMPTS, _SLOWEST_BYTES_A_SECOND = 10, 3, 250_000
_S3_OPTIONS = {
    "max_concurrency": 1,  # One request reads a file, so it cannot be replaced halfway.
    "config_kwargs": {
        "read_timeout": _SILENCE_S,
        "retries": {"mode": "standard", "total_max_attempts": _ATTEMPTS},
        # Some S3 servers send a part of an object with the checksum of the whole.
        "response_checksum_validation": "when_required",
    },
}


class StorageError(TwotowerError):
    """The storage cannot be read or written just now."""


@dataclass(frozen=True)
class Storage:
    """Files by name. A reader finds a file whole or not at all.

    In an object store, any method may raise `StorageError`; on this machine, `OSError`.
    """

    url: str = field(repr=False)

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{name}") if name else self

    @property
    def path(self) -> Path | None:
        """The folder, if it is on this machine or mounted on it."""
        folder = self.url.removeprefix("file://")
        return None if "://" in folder else Path(folder).expanduser().absolute()

    def locate(self, name: str = "") -> str:
        """The path or address of a file or of this folder, with no credentials."""
        return str(self.path / name) if self.path else without_credentials((self / name).url)

    def write(self, name: str, content: bytes | memoryview, *, durable: bool = True) -> None:
        with self.writing(name, durable=durable) as file:
            file.write(content)

    @contextmanager
    def writing(self, name: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        """Yield a file to write, which gets the name if the block succeeds."""
        if self.path:
            with atomic(self.path / name) as draft, draft.open("wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fdatasync(file)
                check_leases()
        else:
            with TemporaryFile() as file:  # It has no name, so not even a kill leaves a copy.
                yield file
                file.seek(0)
                self.put_file(name, Path(f"/dev/fd/{file.fileno()}"))

    def put_file(self, name: str, source: Path) -> None:
        """Store a copy of a file that is on this machine."""
        if self.path:
            with self.writing(name) as file, source.open("rb") as content:
                shutil.copyfileobj(content, file)
            return
        check_leases()
        with self._reaching() as (system, root):
            make_folder(system, posixpath.dirname(f"{root}/{name}"))
            deadline = _deadline(system, source.stat().st_size)
            system.put_file(str(source), f"{root}/{name}", **deadline)

    def read(self, name: str) -> bytes:
        with self._reaching() as (system, root):
            content: bytes = system.cat_file(f"{root}/{name}")
            return content

    def read_if_exists(self, name: str) -> bytes | None:
        with self._reaching() as (system, root), suppress(FileNotFoundError):
            content: bytes = system.cat_file(f"{root}/{name}")
            return content
        return None

    def exists(self, name: str) -> bool:
        """Whether there is a file or a folder of this name."""
        with self._reaching() as (system, root):
            return bool(system.exists(f"{root}/{name}"))

    def modified(self, name: str) -> datetime | None:
        """When a file was last written, or None if it is not there."""
        with self._reaching() as (system, root), suppress(FileNotFoundError):
            time: datetime = system.modified(f"{root}/{name}")
            return time
        return None

    def path_or_content(self, name: str) -> Path | bytes:
        """A file as polars reads it: by its path on this machine, or else from its bytes."""
        return self.path / name if self.path else self.read(name)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A file of which only what is read is fetched."""
        with (
            self._reaching() as (system, root),
            system.open(f"{root}/{name}", "rb", cache_type="none") as file,
        ):
            yield file

    def names(self) -> list[str]:
        """The path from here of every file below."""
        with self._reaching() as (system, root):
            return [path.removeprefix(root).lstrip("/") for path in system.find(root)]

    def sizes(self) -> dict[str, int]:
        """The bytes in each of `names`."""
        with self._reaching() as (system, root):
            found = system.find(root, detail=True).items()
            return {path.removeprefix(root).lstrip("/"): each["size"] for path, each in found}

    def children(self) -> list[str]:
        """The names of the files and folders just below, in order, less drafts."""
        with self._reaching() as (system, root), suppress(FileNotFoundError):
            paths = os.listdir(root) if self.path else system.ls(root, detail=False)  # noqa: PTH208
            names = (posixpath.basename(p.rstrip("/")) for p in paths if p.rstrip("/") != root)
            return sorted(name for name in names if not name.startswith(DRAFT_PREFIX))
        return []

    def put_folder(self, source: Path) -> None:
        """Make this an immutable copy of a folder, unless it is one already."""
        check_leases()
        if self.has_folder():
            return
        if self.path:
            with atomic(self.path) as draft:
                shutil.copytree(source, draft)
            return
        files = [file.relative_to(source) for file in source.rglob("*") if file.is_file()]
        for file in files:
            self.put_file(file.as_posix(), source / file)
        self.write(_CONTENTS, json.dumps([file.as_posix() for file in files]).encode())

    def has_folder(self) -> bool:
        """Whether a `put_folder` has finished here."""
        return self.path.is_dir() if self.path else self.exists(_CONTENTS)

    def local_copy(self, cache: Path) -> Path:
        """What `put_folder` put here: the folder itself, or a copy at `cache` that is made once."""
        if self.path:
            return self.path
        if not cache.exists():
            with atomic(cache) as draft:
                draft.mkdir()
                for name in json.loads(self.read(_CONTENTS)):
                    self._download(name, draft / name)
        return cache

    def remove(self, names: Iterable[str]) -> None:
        with self._reaching() as (system, root):
            for name in names:
                check_leases()
                with suppress(FileNotFoundError):
                    system.rm_file(f"{root}/{name}")

    def clear(self) -> None:
        """Delete the folder and all that is in it, if it is there."""
        self.remove([_CONTENTS])
        with self._reaching() as (system, root):
            remove_folder(system, root)

    def remove_drafts(self) -> None:
        """Delete what killed writers left just below. No one may be writing there."""
        if self.path:
            remove_drafts(self.path)

    def _download(self, name: str, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        with self._reaching() as (system, root):
            system.get_file(f"{root}/{name}", str(file))

    @contextmanager
    def _reaching(self) -> Iterator[tuple[AbstractFileSystem, str]]:
        if self.path:
            yield LocalFileSystem(), str(self.path)
            return
        try:
            options = _S3_OPTIONS if self.url.startswith("s3") else {}
            system, root = url_to_fs(self.url, use_listings_cache=False, **options)
            if options:
                system.retries = 1  # It would multiply botocore's attempts.
            yield system, root.rstrip("/")
        except TwotowerError:
            raise
        except Exception as error:  # Each store has errors of its own, which may quote secrets.
            raise StorageError(
                f"Cannot use TWOTOWER_STORAGE_URI ({type(error).__name__}). Check the address and "
                "the credentials. S3 needs twotower's `s3` extra."
            ) from None


def make_folder(system: AbstractFileSystem, path: str) -> None:
    """Make a folder and its parents, where the file system has folders."""
    if _has_folders(system):
        system.makedirs(path, exist_ok=True)


def remove_folder(system: AbstractFileSystem, path: str) -> None:
    """Delete all that is below a path. Some object stores refuse to delete a folder's own name."""
    with suppress(FileNotFoundError):
        if _has_folders(system):
            system.rm(path, recursive=True)
        elif files := system.find(path):
            system.rm(files)


def _has_folders(system: AbstractFileSystem) -> bool:
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    return _OBJECT_STORES.isdisjoint(protocols)


def _deadline(system: AbstractFileSystem, size: int) -> dict[str, Any]:
    """The option that ends an upload, which no socket's timeout does while it is being sent."""
    seconds = _ATTEMPTS * _SILENCE_S + size / _SLOWEST_BYTES_A_SECOND
    return {"timeout": seconds} if system.async_impl else {}
