"""Writing to a job's storage with no rights beyond its own prefix.

Asked to make a folder, an object store's client looks for the bucket and, if it may not, tries to
create it. Object stores have no folders, so here they are never asked.
"""

from fsspec import AbstractFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem

_OBJECT_STORES = {"s3", "gs", "abfs"}


def make_folder(storage: AbstractFileSystem, path: str) -> None:
    """Make a folder and its parents, where the storage has folders."""
    protocols = [storage.protocol] if isinstance(storage.protocol, str) else storage.protocol
    if _OBJECT_STORES.isdisjoint(protocols):
        storage.makedirs(path, exist_ok=True)


def for_arrow(storage: AbstractFileSystem) -> PyFileSystem:
    """The same storage as an Arrow file system, in which Ray Train keeps checkpoints."""
    return PyFileSystem(_Handler(storage))


class _Handler(FSSpecHandler):  # type: ignore[misc]
    def create_dir(self, path: str, recursive: bool) -> None:
        make_folder(self.fs, path)
