"""Each view's rows for some entities. Digests come first, so only changed rows are built."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import polars as pl
import pyarrow as pa

from twotower_core.arrays import Ints
from twotower_core.data.clock import DAY, to_datetime
from twotower_core.ragged import offsets_of, owners_of, ranges
from twotower_features.ingest.values.codes import Coded
from twotower_features.journal.entries import kinds_under
from twotower_features.store.market import StoredMarket
from twotower_features.user_ranges import UserRange
from twotower_features.views import (
    ITEM_LISTING,
    ITEM_POPULARITY,
    POPULARITY_DAYS,
    USER_HISTORY,
    View,
    feature_name,
    user_profile,
)

HISTORY_COLUMNS = ("user", "item", "time", "kind", "lat", "lon")


@dataclass(frozen=True)
class Rows:
    """All that a view should hold at one time, of some entities."""

    view: View
    ids: pl.Series
    digests: pl.Series  # Of the id and the features together.
    build: Callable[[Ints], pl.DataFrame]  # The features of the rows at some positions.


def table_rows(view: View, ids: pl.Series, features: list[pl.Series]) -> Rows:
    """Rows that are already a table, with the features in the view's order."""
    table = pl.DataFrame(features, schema=view.features)
    ids = ids.head(len(table))  # A view with no features has no rows.
    digests = table.with_columns(ids.alias(view.key)).hash_rows(view.schema_hash)
    return Rows(view, ids, digests, table.gather)


def profile_rows(market: StoredMarket, users: UserRange) -> Rows:
    spec, profiles = market.spec, market.profiles(users)
    features = [profiles[column].alias(feature_name(column)) for column in spec.user_features]
    return table_rows(user_profile(spec.signature), profiles["id"], features)


def item_rows(market: StoredMarket, view: View) -> Rows:
    """The rows of the listing or of the attributes."""
    items = market.items
    names = view.features if view is ITEM_LISTING else market.spec.item_features
    features = [
        items[name].alias(feature) for name, feature in zip(names, view.features, strict=True)
    ]
    return table_rows(view, items["id"], features)


def popularity_rows(market: StoredMarket, end: int) -> Rows:
    """Each item's events in the days before `end`, which is a midnight."""
    totals = market.items.select(item="id", **dict.fromkeys(POPULARITY_DAYS, pl.lit(0, pl.Int64)))
    for counts in market.executor(
        partial(_event_counts, market, end), ((each,) for each in market.shards)
    ):
        totals = pl.concat([totals, counts]).group_by("item").sum()
    totals = totals.sort("item")
    return table_rows(ITEM_POPULARITY, totals["item"], totals.drop("item").get_columns())


def history_rows(market: StoredMarket, users: UserRange, expired: pl.DataFrame) -> Rows:
    """`expired` are those users' events from before the market's. They count only as seen."""
    events, limit = market.events(users, HISTORY_COLUMNS).rechunk(), market.spec.model.history
    kinds = expired["kind"]
    expired = expired.filter(kinds.is_null() | kinds_under(market.spec.events, kinds).is_not_null())
    pairs = pl.concat(each.select("user", "item") for each in (events, expired))

    runs = events["user"].rle().struct.unnest()
    ids, earlier_user = _extended(runs["value"], expired["user"])  # Some have only expired events.
    counts = np.pad(runs["len"].cast(pl.Int64).to_numpy(), (0, len(ids) - len(runs)))
    offsets = offsets_of(counts)
    user = np.append(owners_of(offsets), earlier_user)
    hashes = events.hash_rows(USER_HISTORY.schema_hash + limit), pairs[len(events) :].hash_rows()
    digests = np.zeros(len(ids), np.uint64)
    np.add.at(digests, user, pl.concat(hashes).to_numpy())

    def build(at: Ints) -> pl.DataFrame:
        lengths = np.minimum(counts[at], limit)
        history = offsets_of(lengths)
        newest = events.drop("user")[-ranges(1 - offsets[at + 1], lengths)]

        position = np.full(len(ids), -1)
        position[at] = np.arange(len(at))
        theirs = position[user] >= 0
        items = Coded.of(pairs["item"].filter(theirs), lambda values: values)
        seen = np.sort(position[user[theirs]] << 32 | items.codes.to_numpy())
        seen = seen[np.diff(seen, prepend=-1) > 0]
        seen_counts = np.bincount(seen >> 32, minlength=len(at))

        features = {
            "item_ids": _lists(history, newest["item"]),
            "times": _lists(history, newest["time"].to_physical()),
            "kinds": _lists(history, newest["kind"]),
            "lats": _lists(history, newest["lat"].fill_null(np.nan)),
            "lons": _lists(history, newest["lon"].fill_null(np.nan)),
            "seen_item_ids": _lists(
                offsets_of(seen_counts), items.values.gather(seen & 0xFFFFFFFF)
            ),
            "event_count": counts[at],
            "item_count": seen_counts,
        }
        return pl.DataFrame(features, schema=USER_HISTORY.features)

    return Rows(USER_HISTORY, ids, pl.Series(digests), build)


def _event_counts(market: StoredMarket, end: int, users: UserRange) -> pl.DataFrame:
    time = pl.col("time")
    events = market.events(users, ["user", "item", "time"], time < to_datetime(end))
    counts = {
        name: (time >= to_datetime(end - days * DAY)).sum() if days else pl.len()
        for name, days in POPULARITY_DAYS.items()
    }
    return events.group_by("item").agg(**counts).cast(dict.fromkeys(counts, pl.Int64))


def _extended(ids: pl.Series, others: pl.Series) -> tuple[pl.Series, Ints]:
    """Distinct ids followed by the others that they lack, and each other's position in that."""
    if others.is_empty():
        return ids, np.zeros(0, np.int64)
    ids = pl.concat([ids, others.filter(~others.is_in(ids.implode())).unique().sort()])
    return ids, others.replace_strict(ids, pl.int_range(len(ids), eager=True)).to_numpy()


def _lists(offsets: Ints, values: pl.Series) -> pl.Series:
    flat = values.to_arrow(compat_level=pl.CompatLevel.newest())
    return pl.Series(pa.LargeListArray.from_arrays(offsets, flat))
