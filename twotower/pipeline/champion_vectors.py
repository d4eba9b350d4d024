"""The champion's user and item vectors, as features for other models."""

from collections.abc import Callable
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from twotower.pipeline.tables_by_signature import has_fresh_data
from twotower_core.data.clock import CLOCK_SKEW, to_micros
from twotower_core.data.event_log import EventLog
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.spec.signature import Signature
from twotower_features.locks import hold
from twotower_features.materialization import embeddings
from twotower_features.materialization.changes import Computation
from twotower_features.materialization.rows import HISTORY_COLUMNS, Rows
from twotower_features.store.market import FeastFeatures, StoredMarket
from twotower_features.store.store import EventStore
from twotower_features.user_ranges import UserRange
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_serving.retrieval.feast_features import batch_features

if TYPE_CHECKING:
    from twotower_core.data.catalogue import Catalogue
    from twotower_core.model.score import ItemVectors
    from twotower_core.release import Release

_USERS_AT_ONCE = 2048


def publish_champion(
    registry: Registry,
    store: EventStore,
    load: Callable[[str], Release],
    progress: Progress = unwatched,
    *,
    again: bool = False,
    read: Callable[[Signature], StoredMarket | None] = lambda _: None,
) -> str:
    """Publish the champion's vectors from its stored events, and say what was done.

    If they are its vectors already, that takes no PyTorch, and is repeated only with `again`.
    `read` gives a run's own tables, which for a backfill may be newer than the store's.
    """
    spec, settings = registry.spec, registry.settings
    if not spec.serving.publish_embeddings:
        return "nothing: `serving.publish_embeddings` is off"
    with hold(spec, settings, "publish"):  # So that the last to finish is right.
        if (version := registry.resolve(CHAMPION)) is None:
            return "nothing: there is no champion yet"
        if not again and embeddings.published_release(spec, settings) == version:
            return f"nothing: the vectors are those of version {version}"
        release = load(version)
        with store.using():
            signature, markets = release.signature, [*filter(None, [read(release.signature)])]
            if tables := store.committed.get(signature.tables_key):
                markets.insert(
                    0, StoredMarket(spec.under(signature), store.storage, tables, store.executor)
                )
            if markets and has_fresh_data(spec, settings, version, signature):
                market = replace(max(markets, key=lambda each: each.end), feast=FeastFeatures())
                if summary := _publish(registry, version, release, market, progress):
                    return summary
        return f"nothing yet: the features of version {version} wait for the next refresh"


def _publish(
    registry: Registry, version: str, release: Release, market: StoredMarket, progress: Progress
) -> str | None:
    from twotower_serving.index.index import open_index

    spec, settings, now = registry.spec, registry.settings, datetime.now(UTC)
    index, market = open_index(spec, settings, version, release), market.before(to_micros(now))
    end = market.end or to_micros(release.trained_through)

    def feast_features(among: UserRange) -> tuple[pl.DataFrame | None]:
        if not release.signature.users.feast:
            return (None,)
        ids = market.events(among, ["user"])["user"].unique()
        time = np.full(len(ids), to_micros(datetime.now(UTC)))
        values = batch_features(spec, settings, release.signature, ids, time, time + CLOCK_SKEW)
        return (pl.DataFrame({"id": ids, **values}),)

    embed = partial(_user_rows, market, version, release, index.catalogue, index.items, end)
    items = embeddings.vector_rows(
        ITEM_EMBEDDING, version, index.catalogue.ids, release.exported(index.items.vectors)
    )
    folder = embeddings.publish(
        spec,
        settings,
        release=version,
        dimensions=release.signature.model.dimensions,
        known_at=now,
        users=Computation(
            USER_EMBEDDING, embed, market.shards, executor=market.executor, inputs=feast_features
        ),
        items=Computation(ITEM_EMBEDDING, lambda _: items),
        erasures=market.tables.erasures,
        progress=progress,
    )
    users = market.tally.users
    summary = f"{users:,} user and {len(items.ids):,} item vectors in Feast and {folder}"
    return summary if folder else None


def _user_rows(
    market: StoredMarket,
    version: str,
    release: Release,
    catalogue: Catalogue,
    items: ItemVectors,
    end: int,
    among: UserRange,
    feast: pl.DataFrame | None,
) -> Rows:
    """Some users' vectors. The served `catalogue` may lack an item that is newer than it."""
    from twotower_core.runtime.threads import one_thread

    log = EventLog.of(market.spec, market.events(among, HISTORY_COLUMNS), catalogue).listed()
    ids = log.user_ids.alias("id")
    profiles = ids.to_frame()
    for table in (market.profiles(among), *([] if feast is None else [feast])):
        profiles = profiles.join(table, on="id", how="left", maintain_order="left")
    model, vectors = release.signature.model, []
    with one_thread():
        for start in range(0, len(ids), _USERS_AT_ONCE):
            users = np.arange(start, min(start + _USERS_AT_ONCE, len(ids)))
            history = log.history(users, log.offsets[users + 1], model.history)
            own = profiles.drop("id").slice(start, len(users)).to_dict()
            vectors.append(release.user_vectors(catalogue, items, history, own, end))
    found = np.concatenate([np.zeros((0, model.dimensions), np.float32), *vectors])
    return embeddings.vector_rows(USER_EMBEDDING, version, ids, found)
