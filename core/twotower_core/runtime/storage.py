"""A folder that is on this machine, on a shared mount or in an object store.

Asked to make a folder, an object store's client looks for the bucket and, if it may not, tries to
create it. Object stores have no folders, so here they are never asked.
"""

import os
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, Self

from fsspec import AbstractFileSystem
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem

from twotower_core.errors import TwotowerError
from twotower_core.runtime.files import atomic

_OBJECT_STORES = {"s3", "gs", "abfs"}


@dataclass(frozen=True)
class Storage:
    """Files by name. A reader finds a file whole or not at all."""

    url: str = field(repr=False)

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.url.rstrip('/')}/{name}")

    def write(self, name: str, content: bytes | memoryview, *, durable: bool = True) -> None:
        with self._reaching() as (system, root):
            if isinstance(system, LocalFileSystem):
                with atomic(Path(root, name)) as draft, draft.open("wb") as file:
                    file.write(content)
                    if durable:
                        file.flush()
                        os.fdatasync(file)
            else:
                make_folder(system, posixpath.dirname(f"{root}/{name}"))
                system.pipe_file(f"{root}/{name}", bytes(content))

    def read(self, name: str) -> bytes:
        with self._reaching() as (system, root):
            content: bytes = system.cat_file(f"{root}/{name}")
            return content

    def path_or_content(self, name: str) -> Path | bytes:
        """A file as polars reads it: by its path on this machine, or else from its bytes."""
        with self._reaching() as (system, root):
            return Path(root, name) if isinstance(system, LocalFileSystem) else self.read(name)

    @contextmanager
    def open(self, name: str) -> Iterator[BinaryIO]:
        """A file of which only what is read is fetched."""
        # Some S3 servers send a part of an object with the checksum of the whole.
        options = {"config_kwargs": {"response_checksum_validation": "when_required"}}
        with (
            self._reaching(**options if self.url.startswith("s3") else {}) as (system, root),
            system.open(f"{root}/{name}", "rb", cache_type="none") as file,
        ):
            yield file

    def names(self) -> list[str]:
        """The path from here of every file below."""
        with self._reaching() as (system, root):
            return [path.removeprefix(root).lstrip("/") for path in system.find(root)]

    def remove(self, names: Iterable[str]) -> None:
        with self._reaching() as (system, root):
            for name in names:
                with suppress(FileNotFoundError):
                    system.rm_file(f"{root}/{name}")

    def clear(self) -> None:
        """Delete the folder and all that is in it, if it is there."""
        with self._reaching() as (system, root), suppress(FileNotFoundError):
            system.rm(root, recursive=True)

    @contextmanager
    def _reaching(self, **options: object) -> Iterator[tuple[AbstractFileSystem, str]]:
        if "://" not in self.url:
            yield LocalFileSystem(), str(Path(self.url).expanduser().absolute())
            return
        try:
            system, root = url_to_fs(self.url, use_listings_cache=False, **options)
            yield system, root.rstrip("/")
        except TwotowerError:
            raise
        except Exception as error:  # Each store has errors of its own, which may quote secrets.
            raise TwotowerError(
                f"Cannot use TWOTOWER_STORAGE_URI ({type(error).__name__}). Check the address and "
                "the credentials. S3 needs twotower's `s3` extra."
            ) from None


def make_folder(system: AbstractFileSystem, path: str) -> None:
    """Make a folder and its parents, where the file system has folders."""
    protocols = [system.protocol] if isinstance(system.protocol, str) else system.protocol
    if _OBJECT_STORES.isdisjoint(protocols):
        system.makedirs(path, exist_ok=True)
