"""The serving benchmark's baseline: FastAPI, Feast's client, torch and Milvus, as tutorials do it.

It has the same model, online store and web server as ours. It asks Milvus for just `k` items and
adds the distance and repeat terms to those, and it ignores hours, groups and live events: less
work than ours does, for a feed that may be short or inexact.
"""

import sys
import threading
from datetime import datetime
from typing import Any, Literal

import numpy as np
import polars as pl
import torch
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from pymilvus import DataType, MilvusClient

from twotower_core.data.clock import to_micros
from twotower_core.data.feature_kinds import KINDS
from twotower_core.data.history import History
from twotower_core.data.request_batch import Requests
from twotower_core.model.score import score
from twotower_core.reach import reach
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.views import repo_folder
from twotower_serving.index.index import Index, open_index
from twotower_serving.index.lists import Lists
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.milvus.layout import Layout
from twotower_serving.registry.versions import Registry

KM_PER_DEGREE = 111.2


class FeedQuery(BaseModel):
    user_id: str
    time: datetime
    lat: float | None
    lon: float | None
    k: int


class Item(BaseModel):
    id: str
    score: float
    distance_km: float | None


class BaseResponse(BaseModel):
    items: list[Item]


def unpartitioned(index: Index) -> str:
    return f"{index.name}_unpartitioned"


def load_unpartitioned(client: MilvusClient, index: Index) -> None:
    """The tutorials' collection: an exact index with no partitions, and places as scalars."""
    name = unpartitioned(index)
    if not client.has_collection(name):
        _fill(client, name, index)
    client.load_collection(name)


def _fill(client: MilvusClient, name: str, index: Index) -> None:
    schema = client.create_schema()
    schema.add_field("row", DataType.INT64, is_primary=True)
    schema.add_field("vector", DataType.FLOAT_VECTOR, dim=index.items.vectors.shape[1])
    schema.add_field("lat", DataType.DOUBLE)
    schema.add_field("lon", DataType.DOUBLE)
    exact = client.prepare_index_params()
    exact.add_index("vector", index_type="FLAT", metric_type="IP")
    client.create_collection(name, schema=schema, index_params=exact)
    table = index.catalogue.items.select(
        pl.col("lat", "lon").fill_null(0), vector=index.items.vectors
    )
    for rows in table.with_row_index("row").iter_slices(5000):
        client.insert(name, rows.to_dicts())
    client.flush(name)


def narrowing(index: Index, lists: Lists, layout: Layout, request: Requests) -> dict[str, Any]:
    """The arguments that keep a search of our collection to the lists around a request."""
    cells = index.catalogue.cells
    numbers = lists.holding(cells.offsets[cells.covering(request.points, request.max_km)])
    return {"partition_names": layout.partitions(numbers), "filter": layout.filter(numbers)}


def create_app(spec: Spec, index: Index, client: MilvusClient) -> FastAPI:
    from feast import FeatureStore

    app, catalogue = FastAPI(), index.catalogue
    store = FeatureStore(repo_path=str(repo_folder(spec, index.settings)))
    features = [f"user_history:{name}" for name in ("item_ids", "times", "kinds", "lats", "lons")]
    features += [f"user_profile:{name.removeprefix('user.')}" for name in spec.user_features]
    lists, layout, ids = index.lists(), index.layout(), catalogue.ids.to_list()
    degrees = float(np.max(catalogue.radius_km)) / KM_PER_DEGREE
    one_connection = threading.Lock()  # Threads that share Feast's to SQLite get wrong rows.

    @app.post("/{wiring}")
    def recommend(
        wiring: Literal["unpartitioned", "partitioned"], asked: FeedQuery
    ) -> BaseResponse:
        with one_connection:
            found = store.get_online_features(features, [{"user_id": asked.user_id}]).to_dict()
        user = {name: values[0] for name, values in found.items()}
        history = History(
            np.array([0, len(user["item_ids"])]),
            np.array([catalogue.row_of[item] for item in user["item_ids"]]),
            np.array(user["times"]),
            np.array([spec.events.weights[kind] for kind in user["kinds"]], np.float32),
            np.array(user["lats"], float),
            np.array(user["lons"], float),
        )
        profile = {
            name: pl.Series([user[name.removeprefix("user.")]], dtype=KINDS[kind].dtype)
            for name, kind in spec.user_features.items()
        }
        place = np.array([asked.lat, asked.lon], float)
        columns = to_micros(asked.time), *place, np.inf, -1
        request = Requests(*(np.array([value]) for value in columns), profile)
        query = index.release.embed_queries(catalogue, index.items, request, history)

        collection, where = unpartitioned(index), {}
        if wiring == "partitioned":
            collection, where = index.name, narrowing(index, lists, layout, request)
        elif np.isfinite(degrees):
            across = degrees / np.cos(np.radians(asked.lat))
            where = {
                "filter": f"lat > {asked.lat - degrees} and lat < {asked.lat + degrees} "
                f"and lon > {asked.lon - across} and lon < {asked.lon + across}"
            }
        (hits,) = client.search(collection, query.vectors.tolist(), limit=asked.k, **where)

        order = np.argsort(hits.ids)
        rows, inner = np.array(hits.ids)[order], np.array([hits.distances], np.float32)[:, order]
        km = reach(catalogue, request, rows).km
        scores = score(query, inner, km, rows)[0]
        return BaseResponse(
            items=[
                Item(
                    id=ids[rows[at]],
                    score=scores[at],
                    distance_km=None if km is None else km[0, at],
                )
                for at in np.argsort(-scores)
                if km is None or km[0, at] < catalogue.radius_km[rows[at]]
            ]
        )

    return app


def main(spec_path: str, port: str) -> None:
    torch.set_num_threads(1)
    spec = Spec.load(spec_path)
    settings = Settings.from_environment(spec)
    index = open_index(spec, settings, "1", Registry(spec, settings).load("1"))
    with Milvus.connect(settings) as milvus:
        app = create_app(spec, index, milvus.client)
        uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])
