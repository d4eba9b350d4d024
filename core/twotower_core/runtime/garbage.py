"""Keeping Python's garbage collector from walking the imported libraries again and again."""

import atexit
import gc

_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # Python 3.11 has 700.


def collect_rarely() -> None:
    """Collect less often in this process, and not at its exit. It is for programs, not libraries.

    By default about a fifth of the time that it takes to import the stack goes to collections.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
