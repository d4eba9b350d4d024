"""How a JSON POST is read and answered.

FastAPI describes these routes, but its dependency solver and response validation cost about as
much as scoring a feed. Here pydantic parses the bytes and orjson writes the answer.
"""

import logging
import time
from collections.abc import Callable, Coroutine
from typing import Any

import orjson
from fastapi import HTTPException, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect

from twotower_core.errors import InputError, TwotowerError
from twotower_serving.retrieval.requests import MOST_BYTES, RequestBody

_log = logging.getLogger(__name__)


class JsonRoute(APIRoute):
    """For an async endpoint with one parameter, `body`, that returns a dictionary or its JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model: type[RequestBody] = self.endpoint.__annotations__["body"]

        async def handle(request: Request) -> Response:
            started = time.perf_counter()
            try:
                response = json(await self.endpoint(model.parse(await _content(request))))
            except Exception as error:
                response = problem(request, error)
            request.app.state.metrics.timed(
                self.path, response.status_code, time.perf_counter() - started
            )
            return response

        return handle


def json(content: object, status: int = 200) -> Response:
    body = content if isinstance(content, bytes) else orjson.dumps(content)
    return Response(body, status, media_type="application/json")


def problem(request: Request, error: Exception) -> Response:
    """Any failure as a status and one sentence."""
    if isinstance(error, HTTPException):
        return json({"detail": error.detail}, error.status_code)
    if isinstance(error, InputError | ClientDisconnect):
        return json({"detail": str(error)}, 422)
    if isinstance(error, TwotowerError):
        return json({"detail": str(error)}, 503)
    _log.error("A request failed.", exc_info=error, extra={"route": request.url.path})
    return json({"detail": "The server failed. Its log has the cause."}, 500)


async def _content(request: Request) -> bytes:
    headers = request.headers
    # A page on another origin cannot send this type without a permission that we never give.
    if not headers.get("content-type", "").lower().startswith("application/json"):
        raise HTTPException(415, "Send JSON, with the header `Content-Type: application/json`.")
    content = bytearray()
    if int(headers.get("content-length", 0)) <= MOST_BYTES:
        async for chunk in request.stream():
            content += chunk
            if len(content) > MOST_BYTES:
                break
        else:
            return bytes(content)
    raise HTTPException(413, f"A body may have at most {MOST_BYTES:,} bytes.")
