"""The user's tables after reading: clean, typed and under fixed column names."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import polars as pl

from twotower_core.data.feature_kinds import KINDS
from twotower_core.data.feature_log import FeatureLog
from twotower_core.spec import Spec
from twotower_core.spec.signature import KindName

TIME = pl.Datetime("us", "UTC")

# Minutes since Monday 00:00, local time. `closes` is exclusive, and may run into the next week.
SHIFT = pl.Struct({"opens": pl.Int32, "closes": pl.Int32})

EVENT_KEY = ("user", "time", "item", "kind")

EVENTS: dict[str, pl.DataType] = {
    "user": pl.String(),
    "item": pl.String(),
    "time": TIME,
    "kind": pl.String(),
    "lat": pl.Float64(),
    "lon": pl.Float64(),
    "session": pl.String(),
    "value": pl.Float64(),
    "query": pl.String(),
    "group": pl.String(),
}

# A null sets no limit: the item has no radius, was always listed, or is always open.
ITEMS: dict[str, pl.DataType] = {
    "id": pl.String(),
    "label": pl.String(),
    "lat": pl.Float64(),
    "lon": pl.Float64(),
    "radius_km": pl.Float64(),
    "available": pl.Boolean(),
    "listed_from": TIME,
    "listed_until": TIME,
    "hours": pl.List(SHIFT),
    "groups": pl.List(pl.String),
}

USERS: dict[str, pl.DataType] = {"id": pl.String()}

TABLES = ("events", "items", "users")


@dataclass(frozen=True)
class Dataset:
    """The events, items and users that a spec describes.

    Events are sorted by `EVENT_KEY` and unique on it, and every event's item is in `items`.
    Items and users are sorted by id and unique on it. `users` holds profiles only, so a user with
    events need not be in it.

    Features from the company's Feast repository are there only for work that needs them. The logs
    have their past, and `items` has their values of today, which training must not read.
    """

    events: pl.DataFrame
    items: pl.DataFrame
    users: pl.DataFrame
    item_logs: tuple[FeatureLog, ...] = ()
    user_logs: tuple[FeatureLog, ...] = ()

    @classmethod
    def of(
        cls,
        spec: Spec,
        events: pl.DataFrame,
        items: pl.DataFrame | None = None,
        users: pl.DataFrame | None = None,
    ) -> Self:
        """Sort clean frames and add the columns they lack. The items default to the events'."""
        events = conform(events, EVENTS, spec.events.feature_columns)
        events = events.with_columns(pl.col("kind").fill_null(spec.events.default_kind))
        items = events.select(id=pl.col("item").unique()) if items is None else items
        users = pl.DataFrame(schema=USERS) if users is None else users
        return cls(
            events.sort(EVENT_KEY),
            conform(items, ITEMS, spec.item_features).sort("id"),
            conform(users, USERS, spec.user_features).sort("id"),
        )


def conform(
    frame: pl.DataFrame, schema: Mapping[str, Any], features: Mapping[str, KindName]
) -> pl.DataFrame:
    """Exactly the columns of a schema and of some features, null where the frame has none."""
    return pl.DataFrame(height=frame.height).with_columns(
        frame[name].cast(dtype) if name in frame else pl.lit(None, dtype).alias(name)
        for name, dtype in columns_of(schema, features).items()
    )


def columns_of(schema: Mapping[str, Any], features: Mapping[str, KindName]) -> dict[str, Any]:
    """The types of a schema's columns and of some features."""
    return {**schema, **{name: KINDS[kind].dtype for name, kind in features.items()}}
