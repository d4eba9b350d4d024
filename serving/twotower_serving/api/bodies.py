"""Reading requests' bodies, within a limit on each and a limit on all that are in hand."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import HTTPException, Request

from twotower_serving.api.work_queue import OverloadError
from twotower_serving.retrieval.requests import MOST_BYTES

_MOST_BYTES_IN_HAND = 64 * 2**20
_SHARE = 1 / 4  # Of the room that is left, so that large bodies never shut small ones out.


class Bodies:
    def __init__(self) -> None:
        self._room = _MOST_BYTES_IN_HAND

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """A request's body, which takes up room from its first byte to the end of the block."""
        headers = request.headers
        # A page on another origin cannot send this type without a permission that we never give.
        if not headers.get("content-type", "").lower().startswith("application/json"):
            raise HTTPException(415, "Send JSON, with the header `Content-Type: application/json`.")
        held = self._grow(0, int(headers.get("content-length", 0)))
        try:
            content = bytearray()
            async for chunk in request.stream():
                content += chunk
                if len(content) > held:  # No length was declared.
                    held = self._grow(held, len(content))
            whole = bytes(content)
            del content
            yield whole
        finally:
            self._room += held

    def _grow(self, held: int, size: int) -> int:
        if size > MOST_BYTES:
            raise HTTPException(413, f"A body may have at most {MOST_BYTES:,} bytes.")
        if size > (self._room + held) * _SHARE:
            raise OverloadError
        self._room -= size - held
        return size
