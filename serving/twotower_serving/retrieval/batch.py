"""Recommendations for a frame of requests."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.data.clock import CLOCK_SKEW
from twotower_core.errors import InputError
from twotower_core.geo.cells import spatial_order
from twotower_core.geo.distance import to_points
from twotower_core.ragged import owners_of
from twotower_core.ranking import rank
from twotower_core.runtime.threads import one_thread
from twotower_features.lookup.users import UserStore
from twotower_serving.index.index import Index
from twotower_serving.retrieval.frame_encoding import encode_frame, ids_of
from twotower_serving.retrieval.query_embedding import EmbeddedRequests

_AT_ONCE = 1024
_ROWS_IN_A_PART = 2_000_000


def recommend(
    index: Index,
    store: UserStore,
    feast: Callable[[pl.Series, Ints, Ints], Mapping[str, pl.Series]],
    available: Bools,
    frame: pl.DataFrame,
    k: int,
    only_new: bool,
) -> Iterator[pl.DataFrame]:
    """A row for each recommended item, ordered by `request` (the frame's row) and `rank`, in parts.

    The frame has `user_id`, and may have `lat`, `lon`, `time`, `query`, `group`, `max_km` and the
    spec's context features. What is left out or null means what it does over HTTP.
    `feast` gives the features of `users.feast`, from each request's user, time and limit on stamps.
    """
    if k < 1:
        raise InputError("`k` should be at least 1.")
    if "user_id" not in frame:
        raise InputError(f"The requests need a `user_id` column. They have {frame.columns}.")
    catalogue, signature = index.catalogue, index.release.signature
    user_ids = ids_of(frame, "user_id")
    requests, timed = encode_frame(frame, signature, catalogue)
    until = requests.time + CLOCK_SKEW * ~timed.to_numpy()
    columns = {**requests.columns, **feast(user_ids, requests.time, until)}
    requests = replace(requests, columns=columns)

    def feeds_of(at: Ints) -> pl.DataFrame:
        users = store.read(user_ids[at].to_list(), until[at], catalogue, signature, seen=only_new)
        embedded = EmbeddedRequests.of(
            index.release, catalogue, index.items, requests.take(at), users
        )
        if embedded.lost.any():
            raise InputError(
                f"Request {at[embedded.lost].min() + 1} needs `lat` and `lon`: "
                "no earlier place of its user is known."
            )
        feeds = rank(
            catalogue,
            index.items,
            embedded.requests,
            embedded.queries,
            k,
            available=available,
            excluded=users.seen,
        )
        owner = owners_of(feeds.offsets)
        position = np.arange(len(owner)) - feeds.offsets[owner]
        return pl.DataFrame([at[owner], position + 1, feeds.rows, feeds.score, feeds.km], _FOUND)

    size = max(_ROWS_IN_A_PART // min(k, len(catalogue)), _AT_ONCE)
    for first in range(0, len(requests) or 1, size):
        places = to_points(*(each[first : first + size] for each in (requests.lat, requests.lon)))
        order = first + (spatial_order(places)[0] if len(places) else np.zeros(0, np.int64))
        with one_thread():
            parts = [feeds_of(order[at : at + _AT_ONCE]) for at in range(0, len(order), _AT_ONCE)]
        found = pl.concat([pl.DataFrame(schema=_FOUND), *parts]).sort(
            "request", maintain_order=True
        )
        yield found.select(
            "request",
            user_ids.gather(found["request"]),
            "rank",
            catalogue.ids.gather(found["row"]).alias("item_id"),
            "score",
            pl.col("distance_km").fill_nan(None),
            release=pl.lit(index.version),
        )


_FOUND = pl.Schema(
    {
        "request": pl.Int64,
        "rank": pl.Int32,
        "row": pl.Int64,
        "score": pl.Float32,
        "distance_km": pl.Float32,
    }
)
