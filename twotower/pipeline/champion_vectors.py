"""The champion's user and item vectors, as features for other models."""

from collections.abc import Callable, Mapping
from datetime import UTC, datetime
from typing import TYPE_CHECKING

import numpy as np
import polars as pl

from twotower.pipeline.tables_by_signature import has_fresh_data
from twotower_core.arrays import Floats
from twotower_core.data.clock import CLOCK_SKEW, to_micros
from twotower_core.runtime.locks import lock
from twotower_core.runtime.progress import Progress, unwatched
from twotower_features.lookup.users import UserStore
from twotower_features.materialization import embeddings
from twotower_features.materialization.materialize import newest_event
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_serving.retrieval.feast_features import batch_features

if TYPE_CHECKING:
    from twotower_core.release import Release
    from twotower_serving.index.index import Index

_USERS_AT_ONCE = 2048


def publish_champion(
    registry: Registry,
    load: Callable[[str], "Release"],
    progress: Progress = unwatched,
    *,
    again: bool = False,
) -> str:
    """Publish the champion's vectors from its stored features, and say what was done.

    If they are its vectors already, that takes no PyTorch, and is repeated only with `again`.
    """
    spec, settings = registry.spec, registry.settings
    if not spec.serving.publish_embeddings:
        return "nothing: `serving.publish_embeddings` is off"
    with lock(settings.state(spec) / "publish.lock"):  # So that the last to finish is right.
        if (version := registry.resolve(CHAMPION)) is None:
            return "nothing: there is no champion yet"
        if not again and embeddings.published_release(spec, settings) == version:
            return f"nothing: the vectors are those of version {version}"

        from twotower_serving.index.index import open_index

        release, store = load(version), UserStore(spec, settings)
        if not has_fresh_data(spec, settings, version, release.signature):
            return f"nothing yet: the features of version {version} wait for the next refresh"
        index = open_index(spec, settings, version, release)
        end = to_micros(newest_event(spec, settings) or release.trained_through) + 1
        users, items = store.ids(release.signature), release.exported(index.items.vectors)
        ids = pl.Series(users, dtype=pl.String)
        now = np.full(len(users), to_micros(datetime.now(UTC)))
        feast = batch_features(spec, settings, release.signature, ids, now, now + CLOCK_SKEW)
        folder = embeddings.publish(
            spec,
            settings,
            release=version,
            known_at=datetime.now(UTC),
            users=pl.DataFrame(
                {"id": ids, "vector": _user_vectors(index, store, users, feast, end, progress)}
            ),
            items=pl.DataFrame({"id": index.catalogue.ids, "vector": items}),
        )
    return f"{len(users):,} user and {len(items):,} item vectors in Feast and {folder}"


def _user_vectors(
    index: "Index",
    store: UserStore,
    users: list[str],
    feast: Mapping[str, pl.Series],
    end: int,
    progress: Progress,
) -> Floats:
    from twotower_core.runtime.threads import one_thread

    release, catalogue = index.release, index.catalogue
    vectors = np.empty((len(users), release.signature.model.dimensions), np.float32)
    with one_thread():
        for start in range(0, len(users), _USERS_AT_ONCE):
            progress(start, len(users), "embedding users")
            some = users[start : start + _USERS_AT_ONCE]
            found = store.read(some, np.full(len(some), end), catalogue, release.signature)
            own = {name: column.slice(start, len(some)) for name, column in feast.items()}
            vectors[start : start + len(some)] = release.user_vectors(
                catalogue, index.items, found.history, {**found.profile, **own}, end
            )
    return vectors
