"""The explorer's page and routes. It loads nothing from outside and stores nothing."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import FileResponse
from pydantic import FiniteFloat

from twotower_serving.explorer import views
from twotower_serving.explorer.item_map import Card, ItemMap
from twotower_serving.retrieval.requests import Id
from twotower_serving.retrieval.retriever import Retriever

_FILES = {path.name: path for path in Path(__file__).with_name("static").iterdir()}
_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
}


def explorer_router(get_retriever: Callable[[], Retriever]) -> APIRouter:
    """The page at `/`, and the routes that it calls. They are not part of the public API."""
    routes = APIRouter(include_in_schema=False)
    item_maps: dict[str, ItemMap] = {}

    def live() -> tuple[Retriever, ItemMap]:
        retriever = get_retriever()
        if (item_map := item_maps.get(retriever.index.name)) is None:
            item_maps.clear()
            item_map = item_maps[retriever.index.name] = ItemMap.of(retriever.index)
        return retriever, item_map

    @routes.get("/")
    def page() -> FileResponse:
        return static("index.html")

    @routes.get("/static/{name}")
    def static(name: str) -> FileResponse:
        if name not in _FILES:
            raise HTTPException(404, "The explorer has no such file.")
        return FileResponse(_FILES[name], headers=_HEADERS)

    @routes.get("/v1/explorer/overview")
    def overview() -> views.Overview:
        return views.overview(*live())

    @routes.get("/v1/explorer/map")
    def dots(x: FiniteFloat, y: FiniteFloat, across: FiniteFloat, up: FiniteFloat) -> list[Card]:
        _, item_map = live()
        return [Card(**card) for card in item_map.cards(item_map.within(x, y, across, up))]

    @routes.get("/v1/explorer/visit")
    def visit(user_id: Id = views.NEWCOMER) -> views.Visit:
        return views.visit(*live(), user_id)

    @routes.get("/v1/explorer/feed")
    def feed(request: Annotated[views.FeedQuery, Query()]) -> views.FeedView:
        return views.scene(*live(), request)

    @routes.get("/v1/explorer/similar")
    def similar(request: Annotated[views.SimilarQuery, Query()]) -> list[views.ScoredCard]:
        return views.similar(*live(), request)

    return routes
