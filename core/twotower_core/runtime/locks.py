"""File locks, which the kernel releases however their holder ends, `kill -9` included."""

import fcntl
from pathlib import Path
from typing import BinaryIO


def lock(path: Path, *, shared: bool = False) -> BinaryIO:
    """Wait for a lock. It is held until the returned file is closed."""
    file = path.open("a+b")
    fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    return file


def try_lock(path: Path, *, shared: bool = False) -> BinaryIO | None:
    """As `lock`, but None if it would have to wait."""
    file = path.open("a+b")
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_free(path: Path, *, shared: bool = False) -> bool:
    """Whether the lock could be taken now."""
    file = try_lock(path, shared=shared)
    if file:
        file.close()
    return file is not None
