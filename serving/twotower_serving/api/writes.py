"""Where writes run: in threads of their own, and not at all while the store refuses them."""

import asyncio
import time
from collections.abc import Callable

from twotower_core.settings import Settings
from twotower_features.online.database import StoreDownError
from twotower_features.online.patience import waiting_at_most
from twotower_serving.api.work_queue import DEADLINE_SECONDS, ThreadQueue
from twotower_serving.retrieval.breaker import Breaker
from twotower_serving.retrieval.online_features import OnlineFeatures

_REDIS_THREADS = 8  # Redis syncs their writes to disk together. SQLite takes one at a time.
_LOCK_SECONDS = 5.0
_STUCK_SECONDS = 2.0
_GRACE_SECONDS = 0.25  # Time for a probe to find that the store has just come back.


class Writes:
    """Close it."""

    def __init__(self, features: OnlineFeatures, settings: Settings) -> None:
        self._queue = ThreadQueue(_REDIS_THREADS if settings.redis_url else 1)
        self._features = features
        self._breaker = Breaker(
            waiting_at_most(_LOCK_SECONDS)(features.journal.probe_write),
            tripped="Refusing writes.",
            recovered="The online store takes writes again.",
        )
        self._started: list[float] = []  # Of each write that a thread is making.

    @property
    def waiting(self) -> int:
        return self._queue.waiting

    @property
    def working(self) -> bool:
        """Whether writes are neither refused nor held up by the store."""
        now = time.monotonic()
        return not self._trouble and now - min([now, *self._started]) <= _STUCK_SECONDS

    async def run(self, write: Callable[[], None]) -> None:
        """Return once a write is durable. If this raises, it is stored whole or not at all."""
        async with asyncio.timeout(DEADLINE_SECONDS):
            if self._trouble:
                await asyncio.sleep(_GRACE_SECONDS)
                self._refuse_if_down()
            await self._queue.run(lambda: self._store(write))

    def close(self) -> None:
        self._breaker.stop()

    @property
    def _trouble(self) -> str | None:
        return self._breaker.trouble or self._features.breaker.trouble

    def _refuse_if_down(self) -> None:
        if trouble := self._trouble:
            raise StoreDownError(f"Nothing was stored: send it again. {trouble}")

    def _store(self, write: Callable[[], None]) -> None:
        self._refuse_if_down()
        self._started.append(started := time.monotonic())
        try:
            with waiting_at_most(_LOCK_SECONDS):
                write()
        except StoreDownError as error:
            self._breaker.trip(error)
            raise StoreDownError(f"It may not be stored: send it again. {error}") from error
        finally:
            self._started.remove(started)
