from pathlib import Path

import numpy as np
import polars as pl

from twotower_features.materialization.changes import Computation
from twotower_features.materialization.embeddings import publish, vector_rows
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING


def publish_vectors(shop, release, known_at, users, items, *, before_publishing=lambda: None):
    """Publish dictionaries of vectors by id, less the erased users'."""

    def computation(view, vectors):
        vectors = {key: each for key, each in vectors.items() if not shop.journal.is_erased(key)}
        rows = vector_rows(view, release, pl.Series(list(vectors)), np.float32([*vectors.values()]))
        return Computation(view, lambda _: rows)

    erasures = shop.journal.erasures()
    rows = {
        "users": computation(USER_EMBEDDING, users),
        "items": computation(ITEM_EMBEDDING, items),
    }
    before_publishing()
    folder = publish(
        shop.spec,
        shop.settings,
        release=release,
        dimensions=len(next(iter(users.values()))),
        known_at=known_at,
        erasures=erasures,
        **rows,
    )
    return folder and Path(folder)
