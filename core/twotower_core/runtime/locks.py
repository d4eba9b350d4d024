"""File locks, and the check that stops a writer whose lease on a lock elsewhere has run out.

The kernel releases a file lock however its holder ends, `kill -9` included. The file is opened to
read and to write, since NFS asks the first of a shared lock and the second of an exclusive one.
"""

import fcntl
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_lease_checks: dict[Callable[[], None], int] = {}  # With the thread that took each lease.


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


@contextmanager
def under_lease(check: Callable[[], None]) -> Iterator[None]:
    """A block in which `check_leases` calls `check` in this thread."""
    _lease_checks[check] = threading.get_ident()
    try:
        yield
    finally:
        del _lease_checks[check]


def check_leases() -> None:
    """Raise if this thread has lost a lease. Call it before changing what a lock may guard."""
    for check, thread in _lease_checks.copy().items():
        if thread == threading.get_ident():
            check()
