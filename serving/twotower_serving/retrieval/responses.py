"""Responses: plain dictionaries, which are the JSON of the HTTP API."""

import os
from typing import Literal, NotRequired, TypedDict

import numpy as np

from twotower_core.arrays import Floats

# What an answer had to do without.
Degradation = Literal["features", "feast", "milvus", "mlflow", "release"]
Fault = Literal[Degradation, "writes"]  # What a server is doing without.


class Parts(TypedDict):
    """The terms that sum to an item's score."""

    taste: float
    popularity: float
    distance: float
    repeat: float


class Item(TypedDict):
    id: str
    score: float
    distance_km: float | None
    in_reach: NotRequired[bool]
    label: NotRequired[str | None]
    parts: NotRequired[Parts]


class BaseResponse(TypedDict):
    release: str
    request_id: str
    degraded: list[Degradation]


class Feed(BaseResponse):
    items: list[Item]
    cold: NotRequired[bool]  # The user has no history.
    unknown: NotRequired[list[str]]  # Ids that were to be ranked, and are not in the catalogue.


class ItemVector(TypedDict):
    id: str
    vector: list[float]


class Vectors(BaseResponse):
    vector: NotRequired[list[float]]  # The request's.
    items: NotRequired[list[ItemVector]]


class WriteResponse(TypedDict):
    request_id: str
    accepted: int
    unknown: NotRequired[list[str]]  # Item ids that were stored, and are not in the catalogue.


class ClosedItems(TypedDict):
    item_ids: list[str]
    degraded: NotRequired[list[Degradation]]  # Only if they are the last known ones.


class Readiness(TypedDict):
    release: str
    alias: str
    index: str
    search: str
    degraded: list[Fault]


class ErrorResponse(TypedDict):
    detail: str


def request_id() -> str:
    return os.urandom(16).hex()


def listed(ids: list[str], scores: Floats, km: Floats) -> list[Item]:
    distances = km.astype(object)
    distances[np.isnan(km)] = None
    return [
        {"id": item, "score": score, "distance_km": distance}
        for item, score, distance in zip(ids, scores.tolist(), distances.tolist(), strict=True)
    ]
