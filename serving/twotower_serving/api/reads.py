"""Where reads run: on the event loop, which is quickest, unless they have to wait for a service."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

from twotower_features.online.patience import WouldBlockError, without_blocking
from twotower_serving.api.work_queue import DEADLINE_SECONDS, LoopQueue, ThreadQueue

_THREADS = 40
_DETOUR_SECONDS = 1.0  # After one read had to wait, the next ones go straight to threads.


class Reads:
    def __init__(self) -> None:
        self._on_loop, self._in_threads = LoopQueue(), ThreadQueue(_THREADS)
        self._detour_until = 0.0

    @property
    def waiting(self) -> int:
        return self._on_loop.waiting + self._in_threads.waiting

    async def run[Result](self, read: Callable[[], Result], in_thread: bool = False) -> Result:
        """A read's result. It may be made twice. Raises `OverloadError` or `TimeoutError`."""
        async with asyncio.timeout(DEADLINE_SECONDS):
            if not in_thread:
                with suppress(WouldBlockError):
                    return await self._on_loop.run(lambda: self._without_blocking(read))
            return await self._in_threads.run(read)

    def _without_blocking[Result](self, read: Callable[[], Result]) -> Result:
        if time.monotonic() < self._detour_until:
            raise WouldBlockError
        try:
            with without_blocking():
                return read()
        except WouldBlockError:
            self._detour_until = time.monotonic() + _DETOUR_SECONDS
            raise
