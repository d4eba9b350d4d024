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
from twotower_serving.api.work_queue import DEADLINE_SECONDS
from twotower_serving.retrieval.requests import RequestBody
from twotower_serving.retrieval.responses import ErrorResponse

PROBLEMS: dict[int | str, dict[str, Any]] = {
    status: {"model": ErrorResponse, "description": meaning}
    for status, meaning in {
        401: "The API key is missing or wrong.",
        403: "The call comes from another origin's page.",
        408: "The request did not arrive in time.",
        413: "The body is too large.",
        415: "The body is not sent as JSON.",
        422: "The request is at fault.",
        431: "The headers are too large.",
        503: "No release is loaded yet, the server is overloaded, or a write could not be stored.",
    }.items()
}

_log = logging.getLogger(__name__)


class JsonRoute(APIRoute):
    """For an async endpoint with one parameter, `body`, that returns a dictionary or its JSON."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        model: type[RequestBody] = self.endpoint.__annotations__["body"]

        async def handle(request: Request) -> Response:
            started, state = time.perf_counter(), request.app.state
            try:
                async with state.bodies.read(request) as content:
                    response = json(await self.endpoint(model.parse(content)))
            except Exception as error:
                response = problem(request, error)
            state.metrics.timed(self.path, response.status_code, time.perf_counter() - started)
            return response

        return handle


def json(content: object, status: int = 200) -> Response:
    body = content if isinstance(content, bytes) else orjson.dumps(content)
    headers = {"Retry-After": "1"} if status == 503 else None
    return Response(body, status, headers, "application/json")


def problem(request: Request, error: Exception) -> Response:
    """Any failure as a status and one sentence."""
    if isinstance(error, HTTPException):
        return json({"detail": error.detail}, error.status_code)
    if isinstance(error, ClientDisconnect):  # Only the metrics hear of it.
        return json({}, 408)
    if isinstance(error, TimeoutError):
        return json({"detail": f"It was not done in {DEADLINE_SECONDS} s. Send it again."}, 503)
    if isinstance(error, InputError):
        return json({"detail": str(error)}, 422)
    if isinstance(error, TwotowerError):
        return json({"detail": str(error)}, 503)
    _log.error("A request failed.", exc_info=error, extra={"route": request.url.path})
    return json({"detail": "The server failed. Its log has the cause."}, 500)
