"""The champion's vectors, as features for other models."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from twotower.pipeline.results import (
    StepResult,
)
from twotower.pipeline.runs import Run
from twotower_core.arrays import Floats, Ints
from twotower_core.data.market import Market
from twotower_core.runtime.threads import one_thread
from twotower_features.materialization import embeddings
from twotower_serving.index.index import Index
from twotower_serving.registry.versions import CHAMPION

_USERS_AT_ONCE = 2048


@one_thread()
def publish(run: Run) -> StepResult:
    record, market = run.record, run.market
    champion = run.registry.resolve(CHAMPION)
    if not run.spec.serving.publish_embeddings:
        return StepResult(summary="nothing: `serving.publish_embeddings` is off")
    if record.snapshot is None or champion is None or record.version not in (None, champion):
        return StepResult(summary="nothing: the live index did not change")
    if record.cutoff:
        return StepResult(summary="nothing: a backfill's histories are out of date")

    index = run.index(champion, record.snapshot)
    everyone = market.log.user_ids
    vectors = []
    for start in range(0, len(everyone), _USERS_AT_ONCE):
        run.progress(start, len(everyone), "embedding users")
        users = np.arange(start, min(start + _USERS_AT_ONCE, len(everyone)))
        vectors.append(_user_vectors(market, index, users))
    items = index.release.exported(index.items.vectors)
    folder = embeddings.publish(
        run.spec,
        run.settings,
        release=champion,
        known_at=datetime.now(UTC),
        users=pl.DataFrame({"id": market.log.user_ids, "vector": np.concatenate(vectors)}),
        items=pl.DataFrame({"id": index.catalogue.ids, "vector": items}),
    )
    return StepResult(
        summary=f"{len(everyone):,} user and {len(items):,} item vectors in Feast and {folder}"
    )


def _user_vectors(market: Market, index: Index, users: Ints) -> Floats:
    release, log = index.release, market.log
    history = log.history(users, log.offsets[users + 1], release.signature.model.history)
    profiles = {name: column.gather(users) for name, column in market.profiles.items()}
    return release.user_vectors(index.catalogue, index.items, history, profiles, market.end)
