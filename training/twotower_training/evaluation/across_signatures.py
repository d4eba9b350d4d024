"""Scoring two releases on the same sessions when they read the tables under other signatures."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from twotower_core.data.feature_log import values_as_of
from twotower_core.data.history import History
from twotower_core.data.market import Market
from twotower_core.data.sessions import Sessions

_PLACES = ("id", "lat", "lon")


def why_incomparable(market: Market, other: Market) -> str | None:
    """Why one market's sessions cannot be put to a release that reads the other, if so."""
    ours, theirs = market.spec.signature, other.spec.signature
    same_places = np.array_equal(market.log.lat, other.log.lat, equal_nan=True)
    if ours.events.location != theirs.events.location and not same_places:
        return "they read different places from `events.location`, so their reach differs"
    if ours.timezone != theirs.timezone and not np.array_equal(market.log.time, other.log.time):
        return "they read the events' times in different zones"
    if not market.catalogue.items.select(_PLACES).equals(other.catalogue.items.select(_PLACES)):
        return "they read different items, or places from `items.location`"
    return None


def inputs_of(
    sessions: Sessions, market: Market, source: Market, limit: int
) -> tuple[Mapping[str, pl.Series], History]:
    """The columns and histories of a market's sessions, as a comparable `source` has them."""
    if source.dataset is market.dataset:
        return sessions.requests.columns, sessions.history(market.log, limit)

    key, signature = ["user", "time", "item"], source.spec.signature
    first = market.dataset.events.select(key)[sessions.events[sessions.offsets[:-1]]]
    events = source.dataset.events.join(first, key, "semi").unique(key, keep="first")
    found = first.join(events, key, "left", maintain_order="left").join(
        source.dataset.users, left_on="user", right_on="id", how="left", maintain_order="left"
    )
    names = ["query", *signature.events.feature_columns, *signature.users.feature_columns]
    feast = values_as_of(source.dataset.user_logs, first["user"], sessions.requests.time)
    positions = source.log.positions_at(first["user"], sessions.requests.time)
    return found.select(names).to_dict() | feast, source.log.history(*positions, limit)
