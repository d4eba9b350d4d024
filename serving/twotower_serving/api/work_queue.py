"""A bounded queue in which requests wait for their turn, and which sheds what it cannot serve."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from twotower_core.errors import TwotowerError

DEADLINE_SECONDS = 10  # From a request's last byte to its answer.

_MOST_WAITING = 1024
# A short queue that moves slowly is a busy machine. Only a long one that does is an overload.
_LONG_QUEUE, _LONG_WAIT_SECONDS = 64, 2.0

_Result = TypeVar("_Result")


class OverloadError(TwotowerError):
    """A request was refused before any of it was done."""

    def __init__(self) -> None:
        super().__init__("The server is overloaded, and did nothing. Send the request again.")


class WorkQueue:
    """Runs calls in order of arrival: in its own threads, or with none on the event loop."""

    def __init__(self, threads: int) -> None:
        self._pool = ThreadPoolExecutor(threads) if threads else None
        self._turns = asyncio.Semaphore(threads or 1)
        self._arrivals: OrderedDict[object, float] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._arrivals)

    async def run(self, call: Callable[[], _Result]) -> _Result:
        """The call's result. If this is cancelled before its turn, the call is never made."""
        await self._take_turn()
        if self._pool is None:
            try:
                await asyncio.sleep(0)  # Between any two calls the loop answers probes.
                return call()
            finally:
                self._turns.release()
        running = asyncio.get_running_loop().run_in_executor(self._pool, call)
        running.add_done_callback(lambda _: self._turns.release())
        return await asyncio.shield(running)

    async def _take_turn(self) -> None:
        ticket, now = object(), time.monotonic()
        if self.waiting >= _LONG_QUEUE:
            longest_wait = now - next(iter(self._arrivals.values()))
            if self.waiting >= _MOST_WAITING or longest_wait > _LONG_WAIT_SECONDS:
                raise OverloadError
        self._arrivals[ticket] = now
        try:
            await self._turns.acquire()
        finally:
            del self._arrivals[ticket]
