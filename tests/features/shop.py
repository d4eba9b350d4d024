"""A tiny shop whose orders, features and live events a test can state in a line."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from twotower_core.data.clock import SECOND, to_micros
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.journal import Journal, LiveEvent
from twotower_features.lookup.users import UserStore
from twotower_features.materialization.materialize import materialize
from twotower_features.views import repo_folder

START = datetime(2025, 1, 1, 0, 0, tzinfo=UTC)
LATE = 1_000_000


def at(seconds):
    return START + timedelta(seconds=seconds)


def live(user, item, seconds, **details):
    return LiveEvent(user, item, to_micros(at(seconds)), **details)


def shop_spec(features=None, history=100, name="corner-shop"):
    kinds = {"column": "kind", "weights": {"click": 0.25, "order": 1}}
    content = {
        "name": name,
        "events": {"path": "e", "user": "u", "item": "i", "time": "t", "kind": kinds},
        "items": {"path": "i", "id": "i"},
        "model": {"history": history},
    }
    users = {"users": {"path": "u", "id": "u", "features": features}} if features else {}
    return Spec.parse(content | users, Path())


@dataclass
class Shop:
    """An order is `(user, item, seconds)`, with a kind after it if it is not an `order`."""

    settings: Settings
    spec: Spec = field(default_factory=shop_spec)

    @cached_property
    def journal(self):
        return Journal(self.spec, self.settings)

    @cached_property
    def store(self):
        return UserStore(self.spec, self.settings)

    @property
    def repo(self):
        return repo_folder(self.spec, self.settings)

    def market(self, orders=(), users=None, items="abcdef"):
        rows = [(user, item, at(time), *(kind or ["order"])) for user, item, time, *kind in orders]
        events = pl.DataFrame(rows, ["user", "item", "time", "kind"], orient="row")
        tables = events, pl.DataFrame({"id": list(items)}), users and pl.DataFrame(users)
        return Market(self.spec, Dataset.of(self.spec, *tables))

    def materialize(self, orders, cutoff=LATE, **tables):
        return materialize(self.market(orders, **tables), self.settings, at(cutoff))

    def read(self, users, time=LATE, **options):
        times = np.full(len(users), to_micros(at(time)))
        return self.store.read(users, times, self.catalogue, self.spec.signature, **options)

    @cached_property
    def catalogue(self):
        return self.market().catalogue

    def history(self, user, time=LATE, **options):
        """`(item, seconds)`, newest first."""
        history = self.read([user], time, **options).history
        seconds = (history.time - to_micros(START)) / SECOND
        return list(zip(self.catalogue.ids.gather(history.item), seconds.tolist(), strict=True))

    def seen(self, user):
        return "".join(self.catalogue.ids.gather(self.read([user], seen=True).seen[1]).sort())

    def offline(self, seconds, view="user_history", feature="item_ids"):
        """What a point-in-time lookup finds, by Feast's rule."""
        rows = pl.read_parquet(self.repo / "offline" / view / "*.parquet")
        rows = rows.filter(pl.col("event_timestamp") <= at(seconds))
        rows = rows.sort("event_timestamp", "created_timestamp").unique("user_id", keep="last")
        return dict(rows.select("user_id", feature).drop_nulls().iter_rows())


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.slow)])
def settings(request, tmp_path):
    url = request.getfixturevalue("redis_url") if request.param == "redis" else None
    return Settings(home=tmp_path / "home", redis_url=url)


@pytest.fixture
def unregistered(monkeypatch):
    """Leaves out Feast's registry, and so the seconds that importing Feast takes."""
    for module in ("materialize", "embeddings"):
        monkeypatch.setattr(
            f"twotower_features.materialization.{module}.register", lambda spec, settings: None
        )


@pytest.fixture
def shop(settings, unregistered):
    return Shop(settings)
