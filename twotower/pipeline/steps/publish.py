"""The champion's vectors, as features for other models."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from twotower.pipeline.runs import Run
from twotower.pipeline.steps.index import index_of
from twotower_core.arrays import Floats, Ints
from twotower_core.data.market import Market
from twotower_core.data.requests import Requests
from twotower_core.model.default_requests import default_requests
from twotower_core.runtime.threads import one_thread
from twotower_features.materialization import embeddings
from twotower_serving.index.index import Index
from twotower_serving.registry.versions import CHAMPION

_USERS_AT_ONCE = 2048


@one_thread()
def publish(run: Run) -> str:
    record, market = run.record, run.market
    champion = run.registry.resolve(CHAMPION)
    if not run.spec.serving.publish_embeddings:
        return "nothing: `serving.publish_embeddings` is off"
    if record.snapshot is None or champion is None or record.version not in (None, champion):
        return "nothing: the live index did not change"
    if record.cutoff:
        return "nothing: a backfill's histories are out of date"

    index = index_of(run, champion)
    everyone = default_requests(market)
    vectors = []
    for start in range(0, len(everyone), _USERS_AT_ONCE):
        run.progress(start, len(everyone), "embedding users")
        users = np.arange(start, min(start + _USERS_AT_ONCE, len(everyone)))
        vectors.append(_user_vectors(market, index, everyone.take(users), users))
    items = index.release.exported(index.items.vectors)
    folder = embeddings.publish(
        run.spec,
        run.settings,
        release=champion,
        known_at=datetime.now(UTC),
        users=pl.DataFrame({"id": market.log.user_ids, "vector": np.concatenate(vectors)}),
        items=pl.DataFrame({"id": index.catalogue.ids, "vector": items}),
    )
    return f"{len(everyone):,} user and {len(items):,} item vectors in Feast and {folder}"


def _user_vectors(market: Market, index: Index, requests: Requests, users: Ints) -> Floats:
    release, log = index.release, market.log
    history = log.history(users, log.offsets[users + 1], release.spec.model.history)
    queries = release.embed_queries(index.catalogue, index.items, requests, history)
    return release.exported(queries.vectors)
