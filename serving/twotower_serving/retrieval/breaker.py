"""A circuit breaker whose trial calls are made in the background, so that no request waits."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress

_PAUSE_SECONDS = 0.1

_log = logging.getLogger(__name__)


class Breaker:
    """Remembers that a service failed, until a thread finds that `probe` no longer raises."""

    def __init__(self, probe: Callable[[], object], *, tripped: str, recovered: str) -> None:
        """`tripped` and `recovered` are sentences for the log."""
        self.trouble: str | None = None  # Why the service is to be left alone.
        self._probe, self._tripped, self._recovered = probe, tripped, recovered
        self._lock, self._stopped = threading.Lock(), threading.Event()

    def trip(self, error: Exception) -> None:
        with self._lock:
            if self.trouble is None:
                self.trouble = str(error)
                _log.warning("%s %s", self._tripped, error)
                threading.Thread(target=self._recover, daemon=True).start()

    def stop(self) -> None:
        """End the probing for good."""
        self._stopped.set()

    def _recover(self) -> None:
        while not self._stopped.wait(_PAUSE_SECONDS):
            with suppress(Exception):  # Whatever it is, the service is not back.
                self._probe()
                _log.info("%s", self._recovered)
                self.trouble = None
                return
