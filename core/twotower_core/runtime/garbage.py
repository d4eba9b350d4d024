"""When garbage is collected, and giving the memory that it had back to the system."""

import atexit
import ctypes
import gc
import sys

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # The default is 2,000.


def collect_rarely() -> None:
    """Collect less often in this process, and not at its exit. It is for programs, not libraries.

    By default about a fifth of the time that it takes to import the stack goes to collections.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    if "triton" not in sys.modules:  # It lists all that is left as leaks, on standard error.
        gc.freeze()


def release_memory() -> None:
    """Hand back what this process has freed, before it waits for others that need memory."""
    import pyarrow as pa

    gc.collect()
    pa.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it, or needs it.
        trim(0)
