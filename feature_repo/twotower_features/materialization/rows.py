"""Each view's rows, computed from a market. Digests come first, so only changed rows are built."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import polars as pl
import pyarrow as pa

from twotower_core.arrays import Ints
from twotower_core.data.market import Market
from twotower_core.model.popularity import event_counts
from twotower_core.ragged import offsets_of, owners_of, ranges
from twotower_features.journal.entries import kinds_under
from twotower_features.views import (
    ITEM_LISTING,
    ITEM_POPULARITY,
    POPULARITY_DAYS,
    USER_HISTORY,
    View,
    feature_name,
    item_attributes,
    user_profile,
)


@dataclass(frozen=True)
class Rows:
    """All that a view should hold at one time."""

    view: View
    ids: pl.Series
    digests: pl.Series  # Of the id and the features together.
    sizes: Ints  # Roughly the work of building each row, in events.
    build: Callable[[Ints], pl.DataFrame]  # The features of the rows at some positions.


def table_rows(view: View, ids: pl.Series, features: list[pl.Series]) -> Rows:
    """Rows that are already a table, with the features in the view's order."""
    table = pl.DataFrame(features, schema=view.features)
    ids = ids.head(len(table))  # A view with no features has no rows.
    digests = table.with_columns(ids.alias(view.key)).hash_rows(view.schema_hash)
    return Rows(view, ids, digests, np.ones(len(ids), np.int64), table.gather)


def profile_rows(market: Market) -> Rows:
    spec, users = market.spec, market.dataset.users
    profile = [users[column].alias(feature_name(column)) for column in spec.user_features]
    return table_rows(user_profile(spec.signature), users["id"], profile)


def item_rows(market: Market, time: int) -> list[Rows]:
    spec, items = market.spec, market.catalogue.items
    listing = [items[name] for name in ITEM_LISTING.features]
    attributes = [items[column].alias(feature_name(column)) for column in spec.item_features]
    popularity = [
        pl.Series(name, event_counts(market, time, days)) for name, days in POPULARITY_DAYS.items()
    ]
    return [
        table_rows(ITEM_LISTING, items["id"], listing),
        table_rows(item_attributes(spec.signature), items["id"], attributes),
        table_rows(ITEM_POPULARITY, items["id"], popularity),
    ]


def history_rows(market: Market, expired: pl.DataFrame) -> Rows:
    """`expired` are events from before the market's, sorted by user. They count only as seen."""
    log, events, limit = market.log, market.dataset.events, market.spec.model.history
    hashed = events.select("user", "item", "time", "kind", "lat", "lon")
    hashes = hashed.hash_rows(USER_HISTORY.schema_hash + limit).to_numpy()
    digests = np.add.reduceat(hashes, log.offsets[:-1])

    kinds = expired["kind"]
    expired = expired.filter(kinds.is_null() | kinds_under(market.spec.events, kinds).is_not_null())
    runs = expired["user"].rle().struct.unnest()
    run_offsets = offsets_of(runs["len"].cast(pl.Int64).to_numpy())
    user_ids, run_user = _extended(log.user_ids, runs["value"])
    departed = (0, len(user_ids) - len(log.user_ids))  # Users who have only expired events.
    log = replace(log, user_ids=user_ids, offsets=np.pad(log.offsets, departed, "edge"))
    digests, counts = np.pad(digests, departed), np.diff(log.offsets)
    pair_hashes = expired.select("user", "item").hash_rows().to_numpy()
    digests[run_user] += np.add.reduceat(pair_hashes, run_offsets[:-1])
    first_expired, expired_counts = np.zeros((2, len(user_ids)), np.int64)
    first_expired[run_user], expired_counts[run_user] = run_offsets[:-1], np.diff(run_offsets)

    def build(users: Ints) -> pl.DataFrame:
        ends = log.offsets[users + 1]
        history = log.history(users, ends, limit)
        newest = -ranges(1 - ends, np.diff(history.offsets))

        earlier = expired["item"].gather(ranges(first_expired[users], expired_counts[users]))
        ids, earlier_item = _extended(market.catalogue.ids, earlier)
        items = len(ids)
        owner = owners_of(offsets_of(counts[users]))
        pairs = owner * items + log.item[ranges(log.offsets[users], counts[users])]
        earlier_pairs = owners_of(offsets_of(expired_counts[users])) * items + earlier_item
        seen = np.sort(np.append(pairs, earlier_pairs))  # `np.unique` hashes, and takes longer.
        seen = seen[np.diff(seen, prepend=-1) > 0]
        seen_counts = np.bincount(seen // items, minlength=len(users))

        features = {
            "item_ids": _lists(history.offsets, ids.gather(history.item)),
            "times": _lists(history.offsets, pl.Series(history.time)),
            "kinds": _lists(history.offsets, events["kind"].gather(newest)),
            "lats": _lists(history.offsets, pl.Series(history.lat)),
            "lons": _lists(history.offsets, pl.Series(history.lon)),
            "seen_item_ids": _lists(offsets_of(seen_counts), ids.gather(seen % items)),
            "event_count": counts[users],
            "item_count": seen_counts,
        }
        return pl.DataFrame(features, schema=USER_HISTORY.features)

    return Rows(USER_HISTORY, user_ids, pl.Series(digests), counts + expired_counts, build)


def _extended(ids: pl.Series, others: pl.Series) -> tuple[pl.Series, Ints]:
    """Distinct ids followed by the others that they lack, and each other's position in that."""
    if others.is_empty():
        return ids, np.zeros(0, np.int64)
    ids = pl.concat([ids, others.filter(~others.is_in(ids.implode())).unique().sort()])
    return ids, others.replace_strict(ids, pl.int_range(len(ids), eager=True)).to_numpy()


def _lists(offsets: Ints, values: pl.Series) -> pl.Series:
    flat = values.to_arrow(compat_level=pl.CompatLevel.newest())
    return pl.Series(pa.LargeListArray.from_arrays(offsets, flat))
