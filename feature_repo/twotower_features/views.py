"""What is stored in Feast and where, described without importing Feast."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from twotower_core.data.dataset import ITEMS
from twotower_core.data.feature_kinds import KINDS
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import KindName, Signature
from twotower_features.repository import CONFIG, write_repository

USER_ID, ITEM_ID = "user_id", "item_id"

# The columns that offline rows have beside their key and their features.
EVENT_TIME, CREATED_TIME, DIGEST = "event_timestamp", "created_timestamp", "row_digest"

USER_PROFILE = "user_profile"

OFFLINE = "offline"  # The offline store's folder in the repository.

POPULARITY_DAYS = {"events_1d": 1, "events_7d": 7, "events_28d": 28, "events_ever": None}


@dataclass(frozen=True)
class View:
    """A Feast feature view: named, typed features of one kind of entity."""

    name: str
    key: str
    description: str
    features: Mapping[str, pl.DataType]

    @property
    def schema_hash(self) -> int:
        """A number that changes when a feature is added, removed, renamed or retyped."""
        return zlib.crc32(repr(dict(self.features)).encode())


USER_HISTORY = View(
    "user_history",
    USER_ID,
    "A user's newest events as parallel lists, newest first, and totals over all their events.",
    {
        "item_ids": pl.List(pl.String),
        "times": pl.List(pl.Int64),
        "kinds": pl.List(pl.String),
        "lats": pl.List(pl.Float64),
        "lons": pl.List(pl.Float64),
        "seen_item_ids": pl.List(pl.String),
        "event_count": pl.Int64(),
        "item_count": pl.Int64(),
    },
)

ITEM_LISTING = View(
    "item_listing",
    ITEM_ID,
    "Where an item is, how far it reaches and whether it is on offer.",
    {name: ITEMS[name] for name in ("label", "lat", "lon", "radius_km", "available", "groups")},
)

ITEM_POPULARITY = View(
    "item_popularity",
    ITEM_ID,
    "An item's events in the last completed days of the data.",
    {name: pl.Int64() for name in POPULARITY_DAYS},
)

_EMBEDDING = {"vector": pl.List(pl.Float32), "release": pl.String()}
USER_EMBEDDING = View("user_embedding", USER_ID, "The query tower's vector.", _EMBEDDING)
ITEM_EMBEDDING = View("item_embedding", ITEM_ID, "The item tower's vector.", _EMBEDDING)


def user_profile(signature: Signature) -> View:
    return View(
        USER_PROFILE, USER_ID, "The spec's user features.", _typed(signature.users.feature_columns)
    )


def item_attributes(signature: Signature) -> View:
    return View(
        "item_attributes",
        ITEM_ID,
        "The spec's item features.",
        _typed(signature.items.feature_columns),
    )


def all_views(spec: Spec) -> list[View]:
    """Every view that may hold data. One that the spec gives no features is not registered."""
    return [
        USER_HISTORY,
        user_profile(spec.signature),
        USER_EMBEDDING,
        ITEM_LISTING,
        item_attributes(spec.signature),
        ITEM_POPULARITY,
        ITEM_EMBEDDING,
    ]


def feature_name(column: str) -> str:
    """Feast's name for a `Dataset` column: the user's own, unless one of ours has taken it."""
    name = column.partition(".")[2]
    return column if name in (USER_ID, ITEM_ID, EVENT_TIME, CREATED_TIME, DIGEST) else name


def repo_folder(spec: Spec, settings: Settings) -> Path:
    """The Feast repository, for `feast -c FOLDER ...` and `FeatureStore(repo_path=FOLDER)`.

    With a storage set, a home that lacks it gets it now.
    """
    folder = settings.folder("features", spec.slug)
    is_missing = settings.storage_uri and not (folder / CONFIG).exists()
    return write_repository(spec, settings) if is_missing else folder


def _typed(columns: Mapping[str, KindName]) -> dict[str, pl.DataType]:
    return {feature_name(column): KINDS[kind].dtype for column, kind in columns.items()}
