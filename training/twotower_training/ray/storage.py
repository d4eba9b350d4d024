"""A job's storage as Ray Train needs it, with no rights beyond its own prefix."""

from fsspec import AbstractFileSystem
from pyarrow.fs import FSSpecHandler, PyFileSystem

from twotower_core.runtime.storage import make_folder, remove_folder


def for_arrow(storage: AbstractFileSystem) -> PyFileSystem:
    """The same storage as an Arrow file system, in which Ray Train keeps checkpoints."""
    return PyFileSystem(_Handler(storage))


class _Handler(FSSpecHandler):  # type: ignore[misc]
    def create_dir(self, path: str, recursive: bool) -> None:
        make_folder(self.fs, path)

    def delete_dir(self, path: str) -> None:
        remove_folder(self.fs, path)
