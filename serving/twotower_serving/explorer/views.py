"""What the explorer shows, all read from the retriever that answers real requests."""

from datetime import UTC, date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
from pydantic import BaseModel

from twotower_core.data.clock import to_datetime, to_micros, zones_at
from twotower_core.data.history import History
from twotower_features.lookup.users import UserFeatures
from twotower_serving.explorer.item_map import Area, Card, ItemMap, Place
from twotower_serving.retrieval.requests import Id, RecommendRequest, SimilarRequest, TimeAndPlace
from twotower_serving.retrieval.responses import Feed, Parts
from twotower_serving.retrieval.retriever import Retriever

# Stands in for an empty user field. Nobody has its history, so it gets a newcomer's feed.
NEWCOMER = "someone new to the explorer"

_FEED, _SIMILAR, _EVENTS, _USERS, _GROUPS = 20, 6, 50, 100, 500
_TRIAL_AGE = timedelta(hours=1)


class Overview(BaseModel):
    name: str
    items: int
    located: bool
    searchable: bool
    users: list[str]
    groups: list[str]
    areas: list[Area]


class Visit(BaseModel):
    """Where and when to start with a user: as at their last event, a day later."""

    place: Place | None
    day: date
    hour: int


class SimilarQuery(TimeAndPlace):
    item_id: Id


class FeedQuery(TimeAndPlace):
    user_id: Id = NEWCOMER
    query: str | None = None
    group: str | None = None
    only_new: bool = False
    trial: tuple[Id, ...] = ()


class ScoredCard(Card):
    score: float
    distance_km: float | None
    parts: Parts | None = None
    times: int = 0  # The user's events with it, trials included.


class PastEvent(Card):
    when: str | None  # None for a trial.
    kind: str | None


class FeedView(BaseModel):
    release: str
    degraded: list[str]
    zone: str
    weekday: str
    items: list[ScoredCard]
    history: list[PastEvent]
    events: int


def overview(retriever: Retriever, item_map: ItemMap) -> Overview:
    catalogue = item_map.catalogue
    groups = list(catalogue.shelves.code_of)
    fullest = np.argsort(-np.diff(catalogue.shelves.offsets), kind="stable")[:_GROUPS]
    return Overview(
        name=retriever.spec.name,
        items=len(catalogue),
        located=catalogue.located,
        searchable=retriever.signature.events.query is not None,
        users=_regulars(retriever),
        groups=[groups[code] for code in fullest],
        areas=item_map.areas,
    )


def visit(retriever: Retriever, item_map: ItemMap, user: str) -> Visit:
    time = datetime.now(UTC)
    history = _history(retriever, [user], time)
    lat, lon = history.lat, history.lon
    if np.isnan(lat).all() and item_map.catalogue.located:
        lat, lon = item_map.y[history.item], item_map.x[history.item]
    known = np.flatnonzero(~np.isnan(lat))
    place = Place(x=lon[known[0]], y=lat[known[0]]) if len(known) else Place(x=None, y=None)
    if len(history.time):
        time = to_datetime(history.time[0]) + timedelta(days=1)
    local = time.astimezone(_zone(retriever, place.y, place.x))
    hour = local.hour if len(history.time) else 12
    return Visit(place=place if len(known) else None, day=local.date(), hour=hour)


def scene(retriever: Retriever, item_map: ItemMap, request: FeedQuery) -> FeedView:
    """A time with no offset is on the clocks at the place asked about."""
    zone = _zone(retriever, request.lat, request.lon)
    time = request.when(zone.key)
    full = RecommendRequest.parse(
        request.model_dump()
        | {"time": time, "k": _FEED, "explain": True}
        | {"trial": [{"item_id": item, "time": time - _TRIAL_AGE} for item in request.trial]}
    )
    feed = retriever.recommend(full)

    history = _history(retriever, [request.user_id], time)
    row_of = item_map.catalogue.row_of
    tried = np.array([row_of[item] for item in reversed(request.trial) if item in row_of], np.int64)
    weights = retriever.signature.events.weights
    kinds = {np.float32(weight): kind for kind, weight in weights.items() if len(weights) > 1}
    past = [PastEvent(**card, when=None, kind=None) for card in item_map.cards(tried)] + [
        PastEvent(**card, when=_written(at, zone), kind=kinds.get(np.float32(weight)))
        for card, at, weight in zip(
            item_map.cards(history.item[:_EVENTS]), history.time, history.weight, strict=False
        )
    ]
    chosen = np.append(tried, history.item)
    items = _suggestions(item_map, feed)
    for item in items:
        item.times = int((chosen == row_of[item.id]).sum())
    return FeedView(
        release=feed["release"],
        degraded=list(feed["degraded"]),
        zone=zone.key,
        weekday=f"{time:%a}",
        items=items,
        history=past,
        events=len(chosen),
    )


def similar(retriever: Retriever, item_map: ItemMap, request: SimilarQuery) -> list[ScoredCard]:
    time = request.when(_zone(retriever, request.lat, request.lon).key)
    full = request.model_dump() | {"time": time, "k": _SIMILAR, "explain": True}
    return _suggestions(item_map, retriever.similar(SimilarRequest.parse(full)))


def _suggestions(item_map: ItemMap, feed: Feed) -> list[ScoredCard]:
    rows = np.array([item_map.catalogue.row_of[item["id"]] for item in feed["items"]], np.int64)
    pairs = zip(feed["items"], item_map.cards(rows), strict=True)
    return [ScoredCard.model_validate({**item, **card}) for item, card in pairs]


def _regulars(retriever: Retriever) -> list[str]:
    """Some known users, those with the longest histories first."""
    users = retriever.features.read(lambda: retriever.users.sample(_USERS)) or []
    events = np.diff(_history(retriever, users, datetime.now(UTC)).offsets)
    return [users[at] for at in np.argsort(-events, kind="stable")]


def _history(retriever: Retriever, users: list[str], time: datetime) -> History:
    catalogue, at = retriever.index.catalogue, np.full(len(users), to_micros(time))
    found = retriever.features.read(
        lambda: retriever.users.read(users, at, catalogue, retriever.signature)
    )
    return (found or UserFeatures.cold(len(users))).history


def _zone(retriever: Retriever, lat: float | None, lon: float | None) -> ZoneInfo:
    zones, _ = zones_at(
        np.array([lat], float), np.array([lon], float), retriever.signature.timezone
    )
    return ZoneInfo(zones[0])


def _written(time: int, zone: ZoneInfo) -> str:
    local = to_datetime(time).astimezone(zone)
    return f"{local:%a} {local.day} {local:%b %Y, %H:%M}"
