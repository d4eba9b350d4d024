"""Polling a service through a short outage."""

import time
from collections.abc import Callable

from twotower_core.errors import TwotowerError

PATIENCE_SECONDS = 300


def patiently[T](poll: Callable[[], T], service: str) -> T:
    """The result of `poll`, which is tried every second until `PATIENCE_SECONDS` have passed."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return poll()
        except Exception as error:  # Each client has errors of its own, which may quote secrets.
            if time.monotonic() >= deadline:
                raise TwotowerError(
                    f"{service} has failed to answer for {PATIENCE_SECONDS} s "
                    f"({type(error).__name__}). The training job was not stopped."
                ) from None
        time.sleep(1)
