"""After any sequence of operations, the feeds are an approved release's on the newest good data.

The expected feeds are computed from the test's own copy of the tables, with no store or snapshot.
"""

import itertools
import os
import random
import signal
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest
import yaml

from tests.conftest import END
from tests.features.ingest.exports import read_dataset
from tests.twotower.forking import in_a_process
from tests.twotower.pipeline.traces import search_for
from twotower import InputError, Project, RecommendRequest, RefusedError
from twotower.simulator import simulate
from twotower_core.data.clock import to_micros
from twotower_core.data.market import Market
from twotower_core.data.request_batch import Requests
from twotower_core.model.popularity import Popularity
from twotower_core.ranking import rank
from twotower_features.journal.journal import Journal, LiveEvent
from twotower_serving.index.milvus import lite

pytestmark = pytest.mark.slow

ASKED_AT = END + timedelta(hours=23)
EDITS = [
    ("model", "history", [3, 1500]),
    (
        "events",
        "kind",
        [
            {"column": "action", "weights": each}
            for each in ({"order": 1}, {"ORDER": 1, "Click": 0.5}, {"click": 0.2, "order": 1})
        ],
    ),
    ("items", "features", [{"price": "category"}, {"cuisine": "category", "price": "number"}]),
    ("users", "features", [{"household": "category"}, {"household": "number", "plan": "text"}]),
]


@dataclass(frozen=True, eq=False)
class Tables:
    """An export as one run saw it."""

    number: int  # Later runs have higher ones.
    events: pl.DataFrame
    items: pl.DataFrame
    erased: frozenset


def operate(path, operation):
    project = Project(path)
    if operation == "hourly":
        return project.materialize()
    return project.run(local=True) if operation == "retrain" else getattr(project, operation)()


def die_during(path, operation, at_rename):
    renames = itertools.count(1)

    def watch(event, arguments):
        if (
            event == "os.rename"
            and str(path.parent) in str(arguments[1])
            and next(renames) == at_rename
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    with suppress(InputError, RefusedError):
        operate(path, operation)


class Operator:
    """Does things to a home, and keeps its own account of what should be live."""

    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        market = simulate(events=2500, users=100, items=60, cities=1, days=60, end=END, seed=seed)
        named = "customer-number-" + pl.col("customer_id")
        self.path, self.items = market.write(folder), market.items
        self.log = market.events.with_columns(customer_id=named).with_columns(
            search_text=pl.when(pl.int_range(pl.len()) % 20 == 0)
            .then("customer_id")
            .otherwise("search_text")
        )
        self.users = market.users.with_columns(customer_id=named)
        self.users.write_parquet(folder / "users.parquet")
        self.configure(model={"dimensions": 8}, gate={"min_sessions": 50})
        early = self.log.filter(pl.col("created_at") < END - timedelta(days=30))
        self.regulars = early.unique("customer_id", keep="last", maintain_order=True).tail(12)

        self.until, self.broken, self.clock = END - timedelta(days=30), False, itertools.count()
        self.erased, self.closed, self.live = frozenset(), set(), self.log.clear()
        self.histories, self.catalogues = [], []  # The tables that each may be from.
        self.made_from, self.approved, self.champion = {}, set(), None
        self.readings = {}
        self.export()
        self.retrain()

    @property
    def project(self):
        return Project(self.path)

    def configure(self, **sections):
        self.path.write_text(yaml.safe_dump(yaml.safe_load(self.path.read_text()) | sections))

    def export(self):
        self.until += timedelta(days=self.random.choice([0, 1, 3]))
        self.events, self.broken = self.log.filter(pl.col("created_at") < self.until), False
        flipped = pl.int_range(pl.len()) == self.random.randrange(self.items.height)
        self.items = self.items.with_columns(is_active=pl.col("is_active") ^ flipped)
        self.events.write_parquet(self.path.with_name("events.parquet"))
        self.items.write_parquet(self.path.with_name("items.parquet"))

    def export_broken(self):
        accepted = min(each.events["created_at"].max() for each in self.histories)
        cut = self.events.filter(pl.col("created_at") < accepted - timedelta(days=5))
        ids = self.items["store_id"]
        permuted = self.events.with_columns(pl.col("store_id").replace_strict(ids, ids.shuffle(1)))
        self.random.choice([cut, permuted]).write_parquet(self.path.with_name("events.parquet"))
        self.broken = True

    def edit(self):
        section, key, values = self.random.choice(EDITS)
        content = yaml.safe_load(self.path.read_text())[section]
        self.configure(**{section: content | {key: self.random.choice(values)}})

    def post(self):
        journal = Journal(self.project.spec, self.project.settings)
        later = self.log.filter(pl.col("created_at") >= self.until, action="order")
        sent = later.join(self.regulars, "customer_id", "semi", maintain_order="left").head(2)
        rows = sent.select(
            "customer_id", "store_id", pl.col("created_at").dt.epoch("us"), "action", "lat", "lon"
        )
        journal.append([LiveEvent(*row) for row in rows.rows()])
        self.live = pl.concat([self.live, sent])
        self.closed.add(self.random.choice(self.items["store_id"].to_list()))
        journal.set_closed(self.closed, True)

    def erase(self):
        user = self.random.choice(self.regulars["customer_id"].to_list())
        self.project.erase(user)
        self.erased |= {user}

    def hourly(self):
        if tables := self._attempt("hourly"):
            self.histories = [tables]

    def refresh(self):
        if tables := self._attempt("refresh"):
            self.histories, self.catalogues = [tables], [tables]

    def retrain(self):
        if tables := self._attempt("retrain"):
            self.histories = [tables]
            challenger = self.project.status().aliases["challenger"]
            self.made_from[challenger.version] = tables
            if challenger.gate == "promote":
                self._now_live(challenger.version)

    def promote(self):
        self._move(lambda project: project.promote())

    def rollback(self):
        def go_back(project):
            version = project.rollback()
            assert version in self.approved
            return version

        self._move(go_back)

    def move_in_mlflow(self):
        if (version := self.project.registry.resolve("challenger")) in self.made_from:
            self.project.registry.point("champion", version)
            self._now_live(version)

    def kill(self):
        operation = self.random.choice(["hourly", "refresh", "retrain", "promote", "rollback"])
        at_rename = self.random.randint(
            1, {"retrain": 60, "refresh": 35, "hourly": 20}.get(operation, 8)
        )
        print("  ", operation, "at rename", at_rename)
        wanted = self.project.registry.resolve("challenger")
        assert in_a_process(die_during, self.path, operation, at_rename) in (0, -signal.SIGKILL)
        if not self.broken:
            tables = self._tables()
            self.histories, self.catalogues = [*self.histories, tables], [*self.catalogues, tables]

        champion = self.project.status().aliases["champion"]
        if champion.version != self.champion:
            assert {
                "promote": champion.version == wanted,
                "rollback": champion.version in self.approved,
                "retrain": champion.gate == "promote",
            }[operation]
            self.champion = champion.version
            self.approved.add(champion.version)
            self.catalogues += (
                [self.made_from[champion.version]] if champion.version in self.made_from else []
            )

    def check(self):
        people = self.regulars.select("customer_id", "lat", "lon")
        with self.project.open(search="memory") as live:
            release = live.index.release
            feeds = [
                live.recommend(
                    RecommendRequest(user_id=user, lat=lat, lon=lon, time=ASKED_AT, k=60)
                )
                for user, lat, lon in people.rows()
            ]
        assert self.champion in self.approved
        assert {(feed["release"], *feed["degraded"]) for feed in feeds} == {(self.champion,)}
        allowed = [
            self._expected(release, *tables)
            for tables in itertools.product(self.histories, self.catalogues)
        ]
        for at, feed in enumerate(feeds):
            scores = {item["id"]: item["score"] for item in feed["items"]}
            assert any(scores == pytest.approx(each[at], abs=1e-3) for each in allowed), people.row(
                at
            )

    def check_erasures(self):
        # Closing a SQLite file here would drop the locks of this process's own connections.
        if self.erased:
            assert in_a_process(search_for, self.erased, self.project.settings.home) == 0

    def _tables(self):
        return Tables(next(self.clock), self.events, self.items, self.erased)

    def _attempt(self, operation):
        """The tables that a run took in, or None if it rightly refused them."""
        if self.broken:
            with pytest.raises(InputError, match="looks broken"):
                operate(self.path, operation)
            return None
        with suppress(RefusedError):
            operate(self.path, operation)
        return self._tables()

    def _move(self, command):
        before = self.project.status().features_as_of
        try:
            version = command(self.project)
        except InputError as error:
            assert "no earlier champion" in str(error) or self.broken
            return
        if self.project.status().features_as_of != before:  # It had to read the tables.
            self.histories = self.catalogues = [self._tables()]
        self._now_live(version)

    def _now_live(self, version):
        self.champion = version
        self.approved.add(version)
        if own := self.made_from.get(version):
            newer = [each for each in self.catalogues if each.number > own.number]
            self.catalogues = (
                newer if newer and len(newer) == len(self.catalogues) else [own, *newer]
            )

    def _market(self, signature, tables, live, erased):
        spec = self.project.spec.under(signature)
        key = spec.model_dump_json(), tables, live.height  # Live events are only ever added.
        if key not in self.readings:
            exported = pl.concat([tables.events, live])
            frames = {"events.parquet": exported, "items.parquet": tables.items}
            self.readings[key] = read_dataset(spec, frames=frames).dataset
        dataset = self.readings[key]
        events, users = dataset.events, dataset.users
        kept = (
            events.filter(~pl.col("user").is_in(list(erased))),
            users.filter(~pl.col("id").is_in(list(erased))),
        )
        return Market(spec, replace(dataset, events=kept[0], users=kept[1]))

    def _expected(self, release, histories, catalogue):
        known = self._market(release.signature, histories, self.live, self.erased)
        shown = self._market(release.signature, catalogue, self.live.clear(), catalogue.erased)
        people, log, count = self.regulars, known.log, self.regulars.height
        positions = pl.int_range(len(log.user_ids), eager=True)
        user = people["customer_id"].replace_strict(log.user_ids, positions, default=-1).to_numpy()
        history = log.history(user.clip(0), log.offsets[user + 1], release.signature.model.history)
        profiles = people.select(id="customer_id").join(
            known.dataset.users, "id", "left", maintain_order="left"
        )
        requests = Requests(
            np.full(count, to_micros(ASKED_AT)),
            people["lat"].to_numpy(),
            people["lon"].to_numpy(),
            np.full(count, np.inf),
            np.full(count, -1),
            profiles.drop("id").to_dict(),
        )
        items = release.embed_items(shown.catalogue, Popularity.of(shown, shown.end))
        queries = release.embed_queries(shown.catalogue, items, requests, history)
        ids = shown.catalogue.ids
        available = shown.catalogue.available & ~ids.is_in(list(self.closed)).to_numpy()
        feeds = rank(shown.catalogue, items, requests, queries, 60, available=available)
        return [
            dict(
                zip(ids.gather(feeds.rows[start:end]), feeds.score[start:end].tolist(), strict=True)
            )
            for start, end in itertools.pairwise(feeds.offsets)
        ]


OPERATIONS = {
    Operator.export: 4,
    Operator.export_broken: 1,
    Operator.edit: 4,
    Operator.post: 1,
    Operator.erase: 1,
    Operator.hourly: 2,
    Operator.refresh: 2,
    Operator.retrain: 4,
    Operator.promote: 2,
    Operator.rollback: 2,
    Operator.move_in_mlflow: 1,
    Operator.kill: 4,
}


@pytest.mark.parametrize("seed", range(3))
def test_any_sequence_leaves_an_approved_release_on_the_newest_accepted_data(tmp_path, seed):
    operator = Operator(tmp_path, seed)
    steps = [operation for operation, times in OPERATIONS.items() for _ in range(times)]
    operator.random.shuffle(steps)
    with lite.connect(operator.project.settings):
        for step in steps:
            print(step.__name__)
            step(operator)
            operator.check()
            operator.check_erasures()
