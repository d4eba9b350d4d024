"""A tiny shop whose orders, features and live events a test can state in a line."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import cached_property
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import redis

from benchmarks.in_memory import stored
from twotower_core.data.clock import SECOND, to_micros
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.entries import kinds_under
from twotower_features.journal.journal import Journal, LiveEvent
from twotower_features.lookup.users import UserStore
from twotower_features.materialization.materialize import materialize
from twotower_features.online.connection import open_database
from twotower_features.online.database import LIVE_EVENTS
from twotower_features.views import repo_folder

START = datetime(2025, 1, 1, 0, 0, tzinfo=UTC)
LATE = 1_000_000
WEIGHTS = {"click": 0.25, "order": 1}


def at(seconds):
    return START + timedelta(seconds=seconds)


def live(user, item, seconds, **details):
    return LiveEvent(user, item, to_micros(at(seconds)), **details)


def shop_spec(features=None, history=100, name="corner-shop", weights=WEIGHTS, timezone="UTC"):
    kinds = weights and {"column": "kind", "weights": weights}
    content = {
        "name": name,
        "timezone": timezone,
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
        kinds = kinds_under(self.spec.signature.events, events["kind"].cast(pl.String))
        events = events.with_columns(kinds).drop_nulls("kind")
        tables = events, pl.DataFrame({"id": list(items)}), users and pl.DataFrame(users)
        return Market(self.spec, Dataset.of(self.spec, *tables))

    def stored(self, orders=(), **tables):
        return stored(self.market(orders, **tables), self.settings)

    def materialize(self, orders, cutoff=LATE, kept=(), frozen=(), **tables):
        """`kept` and `frozen` are shops with the specs of releases."""
        market, *others = reversed(
            [shop.stored(orders, **tables) for shop in reversed((self, *kept))]
        )
        signatures = [shop.spec.signature for shop in frozen]
        return materialize(market, self.settings, at(cutoff), others=others, frozen=signatures)

    def under(self, **keys):
        """The same store under another spec."""
        return Shop(self.settings, shop_spec(**keys))

    @cached_property
    def database(self):
        return open_database(self.spec, self.settings)

    def entries(self):
        return len(self.database.members(LIVE_EVENTS))

    def profile(self, user):
        return {name: column[0] for name, column in self.read([user]).profile.items()}

    def users(self):
        """Those who have materialized events under this spec."""
        ids = sorted(set(self.store.sample(1000)))
        return [user for user in ids if self.history(user)]

    def knows(self, user):
        found = self.read([user], seen=True)
        profiled = any(column.count() for column in found.profile.values())
        return bool(len(found.history.item) or len(found.seen[1]) or profiled)

    def traces(self, text):
        """The files of the home and the keys of Redis that hold some text."""
        files = [path for path in self.settings.home.rglob("*") if path.is_file()]
        contents = {file: file.read_bytes() for file in files}
        for file in files:
            if file.suffix == ".parquet":
                contents[file] = str(pl.read_parquet(file).rows()).encode()
        if self.settings.redis_url:
            with redis.from_url(self.settings.redis_url) as client:
                client.config_set("rdbcompression", "no")
                contents |= {key: key + client.dump(key) for key in client.scan_iter()}
        return [where for where, content in contents.items() if text.encode() in content]

    def read(self, users, time=LATE, **options):
        times = np.full(len(users), to_micros(at(time)))
        return self.store.read(users, times, self.catalogue, self._signature(), **options)

    def _signature(self):
        """The same object while the spec is unchanged, as a release's is."""
        if vars(self).get("signature") != self.spec.signature:
            self.signature = self.spec.signature
        return self.signature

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

    def offline(self, seconds, view="user_history", feature="item_ids", key="user_id"):
        """What a point-in-time lookup finds, by Feast's rule."""
        rows = pl.read_parquet(self.repo / "offline" / view / "*.parquet")
        rows = rows.filter(pl.col("event_timestamp") <= at(seconds))
        rows = rows.sort("event_timestamp", "created_timestamp").unique(key, keep="last")
        return dict(rows.select(key, feature).drop_nulls().iter_rows())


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
