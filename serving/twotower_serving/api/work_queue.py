"""A bounded queue in which requests wait for their turn, and which sheds what it cannot serve."""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from twotower_core.errors import TwotowerError

DEADLINE_SECONDS = 10  # From a request's last byte to its answer.

_MOST_WAITING = 1024
# A short queue that moves slowly is a busy machine. Only a long one that does is an overload. The
# wait is longer than a read's time-out for any service, so that a stall does not pass for one.
_LONG_QUEUE, _LONG_WAIT_SECONDS = 64, 3.0
_SLICE_SECONDS = 0.02  # Calls run back to back for so long, which is quicker than one at a time.


class OverloadError(TwotowerError):
    """A request was refused before any of it was done."""

    def __init__(self) -> None:
        super().__init__("The server is overloaded, and did nothing. Send the request again.")


class WorkQueue(ABC):
    """Makes calls in order of arrival."""

    def __init__(self) -> None:
        self._calls: OrderedDict[asyncio.Future[Any], tuple[Callable[[], Any], float]]
        self._calls, self._lock = OrderedDict(), threading.Lock()

    @property
    def waiting(self) -> int:
        return len(self._calls)

    async def run[Result](self, call: Callable[[], Result]) -> Result:
        """The call's result. If this is cancelled before its turn, the call is never made."""
        now = time.monotonic()
        result: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        with self._lock:
            if self.waiting >= _LONG_QUEUE:
                _, first_arrival = next(iter(self._calls.values()))
                if self.waiting >= _MOST_WAITING or now - first_arrival > _LONG_WAIT_SECONDS:
                    raise OverloadError
            self._calls[result] = call, now
        try:
            self._dispatch()
            return await result
        finally:
            with self._lock:
                self._calls.pop(result, None)

    @abstractmethod
    def _dispatch(self) -> None:
        """See to it that the call that has just been queued gets its turn."""


class LoopQueue(WorkQueue):
    """Makes calls on the event loop, which reads sockets and answers between slices of them."""

    _resting = False

    def _dispatch(self) -> None:
        if self._calls and not self._resting:
            self._resting, end = True, time.monotonic() + _SLICE_SECONDS
            while self._calls and time.monotonic() < end:
                result, (call, _) = self._calls.popitem(last=False)
                _settle(result, call)
            asyncio.get_running_loop().call_soon(self._resume)  # After the answers have been sent.

    def _resume(self) -> None:
        self._resting = False
        self._dispatch()


class ThreadQueue(WorkQueue):
    """Makes calls in threads of its own. One that was given up on keeps its thread to its end."""

    def __init__(self, threads: int) -> None:
        super().__init__()
        self._pool = ThreadPoolExecutor(threads)

    def _dispatch(self) -> None:
        self._pool.submit(self._make_next)

    def _make_next(self) -> None:
        with self._lock:
            if not self._calls:
                return
            result, (call, _) = self._calls.popitem(last=False)
        outcome: Future[Any] = Future()
        _settle(outcome, call)
        result.get_loop().call_soon_threadsafe(_settle, result, outcome.result)


def _settle[Result](
    result: asyncio.Future[Result] | Future[Result], call: Callable[[], Result]
) -> None:
    if not result.cancelled():
        try:
            result.set_result(call())
        except Exception as error:
            result.set_exception(error)
