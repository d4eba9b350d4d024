"""How long the calls in a block may wait for the online database.

These are limits on the database's silence, which the kernel or SQLite keeps. Time in which the
caller itself is kept from running does not use them up.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

_BRIEF_SECONDS = 0.05

_limit = ContextVar("limit", default=math.inf)


class WouldBlockError(Exception):
    """A call under `without_blocking` needs longer. Nothing has failed yet: call it in a thread."""


def patience(usual_seconds: float) -> float:
    """The seconds that a call may wait here and now."""
    return min(usual_seconds, _limit.get())


@contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """A block in which a database that is silent or locked for so long counts as down."""
    token = _limit.set(patience(seconds))
    try:
        yield
    finally:
        _limit.reset(token)


def without_blocking() -> AbstractContextManager[None]:
    """A block that an event loop can afford to run. It may raise `WouldBlockError`."""
    return waiting_at_most(_BRIEF_SECONDS)


def require_blocking() -> None:
    """Raise `WouldBlockError` if called under `without_blocking`."""
    if _limit.get() <= _BRIEF_SECONDS:
        raise WouldBlockError
