"""Uvicorn's HTTP protocol with the limits that it lacks: on slow requests and on large headers."""

import asyncio
from http import HTTPStatus

import orjson
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_ARRIVAL_SECONDS = 10.0  # For a request to arrive, or else the next `_PROGRESS_BYTES` of it.
_PROGRESS_BYTES = 256 * 2**10
_LAST_CHANCE_SECONDS = 1.0  # If it was this process that stood still, the bytes are there to read.
_MOST_HEADER_BYTES = 64 * 2**10


class LimitedProtocol(HttpToolsProtocol):
    _timer: asyncio.TimerHandle | None = None
    _expecting = True  # A request, or the rest of one.
    _begun = _in_body = False
    _progress = 0  # Bytes of body since the timer was set.
    _header_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._set_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._expecting = True
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MOST_HEADER_BYTES:
            self._hang_up(431, f"Headers may have at most {_MOST_HEADER_BYTES:,} bytes.")
        elif self._expecting and not self._timer:
            self._set_timer()

    def on_message_begin(self) -> None:
        self._expecting = self._begun = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_body, self._header_bytes = True, 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        self._progress += len(body)
        if self._progress >= _PROGRESS_BYTES:
            self._cancel_timer()
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._expecting = self._begun = self._in_body = False
        self._cancel_timer()
        super().on_message_complete()
        if self.cycle.response_complete:  # It was refused early, and is only now idle.
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )

    def on_response_complete(self) -> None:
        if self.cycle.response_complete:
            self.cycle.body = bytearray()  # What a refusal left unread.
        super().on_response_complete()

    def _set_timer(self) -> None:
        self._timer = self.loop.call_later(_ARRIVAL_SECONDS, self._give_last_chance)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer, self._progress = None, 0

    def _give_last_chance(self) -> None:
        self._timer = self.loop.call_later(_LAST_CHANCE_SECONDS, self._time_out)

    def _time_out(self) -> None:
        answering = self.cycle and not self.cycle.response_complete
        if self.pipeline or (answering and not self._in_body):  # An earlier request is in hand.
            self._set_timer()
        else:
            self._hang_up(408, "The request did not arrive in time. Send it again.")

    def _hang_up(self, status: int, detail: str) -> None:
        answered = self._in_body and self.cycle.response_started
        if self._begun and not answered and not self.transport.is_closing():
            body = orjson.dumps({"detail": detail})
            head = (
                f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\nconnection: close\r\n"
                f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self.transport.write(head.encode() + body)
        self.transport.close()
