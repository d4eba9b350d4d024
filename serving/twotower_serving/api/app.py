"""The HTTP API's routes. They only translate."""

import gc
from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from typing import Any

import orjson
from fastapi import APIRouter, FastAPI
from fastapi_offline import FastAPIOffline

from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.threads import one_thread
from twotower_serving.api.auth import Auth
from twotower_serving.api.bodies import Bodies
from twotower_serving.api.health import Health
from twotower_serving.api.json_route import PROBLEMS, JsonRoute, problem
from twotower_serving.api.metrics import Metrics
from twotower_serving.api.probes import add_probes
from twotower_serving.api.reads import Reads
from twotower_serving.api.served_log import ServedLog
from twotower_serving.api.writes import Writes
from twotower_serving.explorer.routes import explorer_router
from twotower_serving.retrieval.reloader import ReleaseReloader
from twotower_serving.retrieval.request_encoding import live_event
from twotower_serving.retrieval.requests import (
    EmbedRequest,
    Event,
    EventsRequest,
    ItemIdsRequest,
    RankRequest,
    RecommendRequest,
    RequestBody,
    SimilarRequest,
)
from twotower_serving.retrieval.responses import (
    ClosedItems,
    Feed,
    Vectors,
    WriteResponse,
    request_id,
)
from twotower_serving.retrieval.retriever import Retriever

_FIRST_LOAD_SECONDS = 30  # After this the server answers /healthz while it goes on loading.


def create_app(reloader: ReleaseReloader, several_workers: bool = False) -> FastAPI:
    spec, settings = reloader.spec, reloader.settings
    reads, writes = Reads(), Writes(reloader.features, settings)
    health = Health(reloader, reads, writes)
    metrics = Metrics(health, several_workers)
    served = ServedLog(spec, settings, reloader.alias) if spec.serving.log else None

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with ExitStack() as running:
            running.enter_context(one_thread())  # It is workers that use the cores.
            running.enter_context(reloader.following(_FIRST_LOAD_SECONDS))
            running.callback(writes.close)
            if served:
                running.enter_context(served.writing())
            gc.freeze()  # A full collection would walk all that the libraries have imported.
            yield

    app = FastAPIOffline(
        title=f"twotower: {spec.name}",
        version=version("twotower"),
        redoc_url=None,
        swagger_ui_parameters={"validatorUrl": None},
        lifespan=lifespan,
    )
    app.state.metrics, app.state.bodies = metrics, Bodies()
    app.add_middleware(Auth, api_key=settings.api_key)
    app.add_exception_handler(TwotowerError, problem)
    app.add_exception_handler(TimeoutError, problem)
    _add_reads(app.router, reloader, reads, metrics, served)
    _add_writes(app.router, reloader, writes)
    add_probes(app.router, health, metrics)
    app.include_router(explorer_router(reloader.retriever))
    if settings.api_key:
        description = app.openapi()
        description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        description["security"] = [{"key": []}]
    return app


def _post(router: APIRouter, path: str, answer: type) -> Callable[[Callable[..., Any]], None]:
    return lambda endpoint: router.add_api_route(
        path,
        endpoint,
        methods=["POST"],
        response_model=answer,
        responses=PROBLEMS,
        route_class_override=JsonRoute,
    )


def _add_reads(
    router: APIRouter,
    reloader: ReleaseReloader,
    reads: Reads,
    metrics: Metrics,
    served: ServedLog | None,
) -> None:
    async def answer[Body: RequestBody, Answer: (Feed, Vectors)](
        method: Callable[[Retriever, Body], Answer], body: Body, in_thread: bool
    ) -> bytes:
        """One response, as JSON. A thread pays only for work that waits or may be long."""
        in_thread |= reloader.retriever().feast is not None

        def read() -> tuple[Retriever, Answer]:
            retriever = reloader.retriever()  # One from before the wait may have been closed.
            return retriever, method(retriever, body)

        retriever, found = await reads.run(read, in_thread)
        found["degraded"] += reloader.faults
        metrics.answered(found)
        content = orjson.dumps(found)
        if served and isinstance(body, RecommendRequest) and not body.trial:
            served.add(method.__name__, body, content, retriever.signature.timezone)
        return content

    @_post(router, "/v1/recommend", Feed)
    async def recommend(body: RecommendRequest) -> bytes:
        """The best `k` items in reach of a user, here and now, or all there are."""
        return await answer(Retriever.recommend, body, in_thread=reloader.search == "milvus")

    @_post(router, "/v1/rank", Feed)
    async def rank(body: RankRequest) -> bytes:
        """The given items in order of score, each marked as in reach or not."""
        return await answer(Retriever.rank, body, in_thread=False)

    @_post(router, "/v1/similar", Feed)
    async def similar(body: SimilarRequest) -> bytes:
        """The items most like one item; with a place, only those in reach of it."""
        return await answer(Retriever.similar, body, in_thread=True)

    @_post(router, "/v1/embed", Vectors)
    async def embed(body: EmbedRequest) -> bytes:
        """The vector of a user's request, the vectors of some items, or both."""
        return await answer(Retriever.embed, body, in_thread=False)

    @router.get("/v1/items/closed", responses=PROBLEMS)
    async def closed_items() -> ClosedItems:
        """The items that are closed through this API."""
        closed = ClosedItems(item_ids=sorted(await reads.run(reloader.features.closed)))
        if reloader.features.breaker.trouble:
            closed["degraded"] = ["features"]
        return closed


def _add_writes(router: APIRouter, reloader: ReleaseReloader, writes: Writes) -> None:
    journal = reloader.features.journal

    def response(item_ids: list[str]) -> WriteResponse:
        written: WriteResponse = {"request_id": request_id(), "accepted": len(item_ids)}
        if loaded := reloader.loaded:
            written["unknown"] = loaded.unknown(dict.fromkeys(item_ids))
        return written

    async def write_events(store: Callable[..., None], events: list[Event]) -> WriteResponse:
        """Store events as the served release reads them; before there is one, as the spec does."""
        signature = loaded.signature if (loaded := reloader.loaded) else reloader.spec.signature
        entries = [live_event(event, signature.timezone) for event in events]
        await writes.run(partial(store, entries, signature))
        return response([event.item_id for event in events])

    async def write_closures(item_ids: list[str], closed: bool) -> WriteResponse:
        def write() -> None:
            journal.set_closed(item_ids, closed)
            reloader.features.closed()  # So they stand here even if the store now goes down.

        await writes.run(write)
        return response(item_ids)

    @_post(router, "/v1/events", WriteResponse)
    async def events(body: EventsRequest) -> WriteResponse:
        """Store live events: all of them, or none. Sending one again changes nothing."""
        return await write_events(journal.append, body.events)

    @_post(router, "/v1/events/retract", WriteResponse)
    async def retract_events(body: EventsRequest) -> WriteResponse:
        """Take back events, such as a cancelled order, named by user, item, time and kind."""
        if any(event.time is None for event in body.events):
            raise InputError("Give the `time` of each event to retract.")
        return await write_events(journal.retract, body.events)

    @_post(router, "/v1/items/close", WriteResponse)
    async def close_items(body: ItemIdsRequest) -> WriteResponse:
        """Keep items out of every feed, from now until they are reopened here."""
        return await write_closures(body.item_ids, closed=True)

    @_post(router, "/v1/items/reopen", WriteResponse)
    async def reopen_items(body: ItemIdsRequest) -> WriteResponse:
        """Undo a closure. The catalogue's own `available` and hours still apply."""
        return await write_closures(body.item_ids, closed=False)
