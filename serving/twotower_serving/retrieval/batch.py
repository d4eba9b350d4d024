"""Recommendations for a frame of requests."""

from datetime import UTC, datetime

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import to_micros, to_utc
from twotower_core.data.dataset import conform
from twotower_core.data.requests import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.errors import InputError
from twotower_core.geo.cells import spatial_order
from twotower_core.ragged import owners_of
from twotower_core.ranking import rank
from twotower_core.runtime.threads import one_thread
from twotower_core.spec import Spec
from twotower_features.lookup.users import UserStore
from twotower_serving.index.index import Index
from twotower_serving.retrieval.query_embedding import CLOCK_SKEW, EmbeddedRequests
from twotower_serving.retrieval.request_encoding import group_code

_AT_ONCE = 1024
_COLUMNS = {
    "user_id": pl.String,
    "lat": pl.Float64,
    "lon": pl.Float64,
    "max_km": pl.Float32,
    "query": pl.String,
    "group": pl.String,
}
_FAULTS = {
    "has no `user_id`": pl.col("user_id").is_null(),
    "has only one of `lat` and `lon`": pl.col("lat").is_null() != pl.col("lon").is_null(),
    "has a `lat` outside -90..90": pl.col("lat").abs() > 90,
    "has a `lon` outside -180..180": pl.col("lon").abs() > 180,
    "has a `max_km` that is not above 0": pl.col("max_km") <= 0,
}


@one_thread()
def recommend(
    spec: Spec,
    index: Index,
    store: UserStore,
    available: Bools,
    frame: pl.DataFrame,
    k: int,
    only_new: bool,
) -> pl.DataFrame:
    """A row for each recommended item, ordered by `request` (the frame's row) and `rank`.

    The frame has `user_id`, and may have `lat`, `lon`, `time`, `query`, `group`, `max_km` and the
    spec's context features. What is left out or null means what it does over HTTP.
    """
    if k < 1:
        raise InputError("`k` should be at least 1.")
    catalogue, model = index.catalogue, index.release.spec
    user_ids, requests, until = read_requests(frame, spec, model, catalogue)
    order = spatial_order(requests.points)[0] if len(requests) else np.zeros(0, np.int64)

    def feeds_of(at: Ints) -> pl.DataFrame:
        users = store.read(user_ids[at].to_list(), until[at], catalogue, model, seen=only_new)
        embedded = EmbeddedRequests.of(index, requests.take(at), users)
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

    parts = [feeds_of(order[start : start + _AT_ONCE]) for start in range(0, len(order), _AT_ONCE)]
    found = pl.concat([pl.DataFrame(schema=_FOUND), *parts]).sort("request", maintain_order=True)
    return found.select(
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


def read_requests(
    frame: pl.DataFrame, spec: Spec, model: Spec, catalogue: Catalogue
) -> tuple[pl.Series, Requests, Ints]:
    """The users, their requests, and the times up to which their events count."""
    if "user_id" not in frame:
        raise InputError(f"The requests need a `user_id` column. They have {frame.columns}.")
    try:
        table = conform(frame, _COLUMNS, {}).fill_nan(None)
        context = conform(frame, {"user_id": pl.String}, model.events.features)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"A column of the requests has the wrong type: {error}") from None
    for fault, at_fault in _FAULTS.items():
        if (rows := table.select(at_fault.arg_true()).to_series()).len():
            raise InputError(f"Request {rows[0] + 1} {fault}.")
    group = catalogue.shelves.codes(table["group"])
    for name in table["group"].filter(group == NO_GROUP).drop_nulls().head(1):
        group_code(name, catalogue)

    time, now = _micros(frame, spec.timezone), to_micros(datetime.now(UTC))
    columns = {f"{model.events.prefix}.{name}": context[name] for name in model.events.features}
    requests = Requests(
        time=time.fill_null(now).to_numpy(),
        lat=table["lat"].to_numpy(),
        lon=table["lon"].to_numpy(),
        max_km=table["max_km"].fill_null(np.inf).to_numpy(),
        group=group,
        columns=columns | ({"query": table["query"]} if table["query"].count() else {}),
    )
    return table["user_id"], requests, time.fill_null(now + CLOCK_SKEW).to_numpy()


def _micros(frame: pl.DataFrame, timezone: str) -> pl.Series:
    if "time" not in frame or not frame["time"].count():
        return pl.repeat(None, frame.height, dtype=pl.Int64, eager=True)
    time = frame["time"]
    if not isinstance(time.dtype, pl.Datetime):
        raise InputError(f"The requests' `time` should hold datetimes, not {time.dtype}.")
    return to_utc(time, timezone).dt.epoch("us")
