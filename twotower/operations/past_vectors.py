"""Vectors as of past moments, on which another model can be trained.

Requests are cut by time into periods. All of a period's requests see the items as they were when
its first day began, so none sees the future.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from tempfile import TemporaryFile
from typing import Any

import numpy as np
import polars as pl

from twotower.pipeline.shard_execution import event_store
from twotower.pipeline.tables_by_signature import read_under
from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import NOT_LISTED
from twotower_core.data.clock import DAY, to_micros
from twotower_core.data.dataset import TIME
from twotower_core.data.feature_log import values_as_of
from twotower_core.data.request_batch import Requests
from twotower_core.errors import InputError
from twotower_core.model.popularity import Popularity
from twotower_core.model.score import ItemVectors
from twotower_core.release import Release
from twotower_core.runtime.threads import one_thread
from twotower_features.feast_inputs.datasets import past_logs
from twotower_features.journal.journal import Journal
from twotower_features.lookup.users import UserFeatures
from twotower_features.store.market import FeastFeatures, StoredMarket
from twotower_serving.registry.versions import Registry
from twotower_serving.retrieval.frame_encoding import encode_frame, ids_of, to_frame
from twotower_serving.retrieval.query_embedding import EmbeddedRequests

_MOST_PERIODS = 16
_USERS_AT_ONCE, _REQUESTS_AT_ONCE, _ROWS_IN_A_PART = 100_000, 1024, 200_000


@dataclass(frozen=True)
class _Asked:
    user_ids: pl.Series
    requests: Requests
    first: Ints  # The first row with the same request. A ranker's table repeats each for its items.
    item_rows: Ints | None  # In the catalogue, if the requests name items.


def past_vectors(
    registry: Registry, version: str, frames: Mapping[str, Any], rows: Any
) -> Iterator[pl.DataFrame]:
    """A row for each request, in their order, in parts. The first comes once all are computed."""
    spec, settings, frame = registry.spec, registry.settings, to_frame(rows)
    for name in ("user_id", "time"):
        if name not in frame:
            raise InputError(f"The requests need a `{name}` column. They have {frame.columns}.")
    release = registry.load(version)
    with TemporaryFile() as file:
        with event_store(spec, settings, local=True).using() as store:
            market = read_under(release.signature, spec, settings, store, frames).market
            asked = _read(frame, release, market)
            shape = (1 + ("item_id" in frame), frame.height, release.signature.model.dimensions)
            vectors = np.zeros(shape, np.float32)
            if frame.height:
                vectors = np.memmap(file, np.float32, "w+", shape=shape)
                _fill(vectors, release, _with_feast(registry, release, market, asked), asked)

        time = asked.requests.time
        known = pl.DataFrame({"user_id": asked.user_ids, "time": pl.Series(time).cast(TIME)})
        known = known.with_row_index("request").cast({"request": pl.Int64})
        if asked.item_rows is not None:
            known = known.with_columns(item_id=market.catalogue.ids.gather(asked.item_rows))
        learned = pl.Series(market.precision.floor(time) < to_micros(release.trained_through))
        known = known.with_columns(learned=learned, release=pl.lit(version))
        for start in range(0, frame.height or 1, _ROWS_IN_A_PART):
            part = slice(start, start + _ROWS_IN_A_PART)
            found = vectors[0, asked.first[part]], *vectors[1:, part]
            named = map(pl.Series, ("vector", "item_vector"), map(np.array, found), strict=False)
            yield known.slice(start, _ROWS_IN_A_PART).with_columns(named)


def _read(frame: pl.DataFrame, release: Release, market: StoredMarket) -> _Asked:
    requests, timed = encode_frame(frame, release.signature, market.catalogue)
    for row in (~timed).arg_true().head(1):
        raise InputError(f"Request {row + 1} needs a `time`: its vector is as of that moment.")
    item_rows = None
    if "item_id" in frame:
        item_rows = market.catalogue.rows(ids := ids_of(frame, "item_id"))
        for row in np.flatnonzero(item_rows == NOT_LISTED)[:1].tolist():
            problem = f"`{ids[row]}` is not in the catalogue" if ids[row] else "`item_id` is empty"
            raise InputError(f"Request {row + 1}: {problem}.")
    user_ids = ids_of(frame, "user_id")
    inputs = {"time": requests.time, "lat": requests.lat, "lon": requests.lon, **requests.columns}
    table = pl.DataFrame({"user": user_ids, **inputs}).with_row_index("row")
    first = table.select(pl.col("row").first().over("user", *inputs)).to_series().to_numpy()
    return _Asked(user_ids, requests, first, item_rows)


def _with_feast(
    registry: Registry, release: Release, market: StoredMarket, asked: _Asked
) -> StoredMarket:
    """The market with the past of the release's Feast features, around the requests' times."""
    spec, settings, signature = registry.spec, registry.settings, release.signature
    span = int(asked.requests.time.min()) - DAY, int(asked.requests.time.max())
    users = asked.user_ids.unique()
    if signature.users.feast:
        users = users.filter(~Journal(spec, settings).erased(users))
    logs = FeastFeatures(
        item_logs=past_logs(spec, settings, signature.items, market.catalogue.ids, *span),
        user_logs=past_logs(spec, settings, signature.users, users, *span),
    )
    return replace(market, spec=spec.under(signature), feast=logs)


@one_thread()
def _fill(vectors: Floats, release: Release, market: StoredMarket, asked: _Asked) -> None:
    """Write the first rows' query vectors to `vectors[0]`, and any items' to `vectors[1]`."""
    day = asked.requests.time // DAY * DAY
    starts = np.unique(day)
    if len(starts) > _MOST_PERIODS:
        starts = np.unique(np.sort(day)[np.arange(_MOST_PERIODS) * len(day) // _MOST_PERIODS])
    period = starts.searchsorted(day, side="right") - 1
    group = (asked.user_ids.rank("dense").to_numpy() - 1) // _USERS_AT_ONCE
    for number, popularity in enumerate(Popularity.over_time(market, starts.tolist())):
        items = release.embed_items(market.sample.catalogue_at(int(starts[number])), popularity)
        own = np.flatnonzero(period == number)
        if asked.item_rows is not None:
            exported = release.exported(items.vectors)
            for rows in np.array_split(own, len(own) // _ROWS_IN_A_PART + 1):
                vectors[1, rows] = exported[asked.item_rows[rows]]
        own = own[asked.first[own] == own]
        for each in np.unique(group[own]):
            for at, found in _queries(release, market, items, asked, own[group[own] == each]):
                vectors[0, at] = found


def _queries(
    release: Release, market: StoredMarket, items: ItemVectors, asked: _Asked, at: Ints
) -> Iterator[tuple[Ints, Floats]]:
    """The vectors of some requests, whose users' events fit in memory, a few at a time."""
    ids, requests = asked.user_ids.gather(at), asked.requests.take(at)
    theirs = market.of_users(ids.unique())
    user, end = theirs.log.positions_at(ids, market.precision.floor(requests.time))
    table = ids.to_frame("id").join(theirs.dataset.users, "id", "left", maintain_order="left")
    profiles = table.drop("id").to_dict() | values_as_of(market.feast.user_logs, ids, requests.time)
    for some in np.split(np.arange(len(at)), range(_REQUESTS_AT_ONCE, len(at), _REQUESTS_AT_ONCE)):
        users = replace(
            UserFeatures.cold(len(some)),
            history=theirs.log.history(user[some], end[some], release.signature.model.history),
            profile={name: column.gather(some) for name, column in profiles.items()},
        )
        embedded = EmbeddedRequests.of(release, market.catalogue, items, requests.take(some), users)
        yield at[some], release.exported(embedded.queries.vectors)
