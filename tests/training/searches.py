"""A tiny market in which people order what they searched for."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl

from tests.training.evaluation.markets import market_of
from twotower_core.data.dataset import Dataset
from twotower_core.data.history import History
from twotower_core.data.market import Market
from twotower_core.model.popularity import Popularity
from twotower_core.spec import Spec

DISHES = ["pizza", "sushi", "tacos", "curry"]
ITEMS = [{"id": dish, "item.menu": f"fresh {dish}"} for dish in DISHES]
TABLES = {
    "events": {"path": "-", "user": "u", "item": "i", "time": "t", "query": "q", "session": "s"},
    "items": {"path": "-", "id": "id", "features": {"menu": "text"}},
}


def searches(count=96, items=ITEMS, **sections):
    """Twelve users over four days. Each session orders the dish that it searched for."""
    dishes = np.random.default_rng(0).choice([item["id"] for item in items], count)
    events = [
        (f"user {n % 12}", dish, n * 4 // count, {"query": dish, "session": str(n)})
        for n, dish in enumerate(dishes.tolist())
    ]
    spec = Spec.parse({"name": "test", **TABLES, **sections}, Path())
    return Market(spec, Dataset.of(spec, market_of(events).dataset.events, pl.from_dicts(items)))


def top_dishes(release, market, **columns):
    requests = replace(market.sessions.requests.take(np.arange(4)), columns=columns)
    items = release.embed_items(market.catalogue, Popularity.of(market, market.end))
    queries = release.embed_queries(market.catalogue, items, requests, History.empty(4))
    return market.catalogue.ids.gather((queries.vectors @ items.vectors.T).argmax(1)).to_list()
