"""The company's own Feast features, from a spec to a served feed."""

import shutil
import signal
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from fastapi.testclient import TestClient

from tests.company import Company
from tests.conftest import END
from tests.services import eventually, free_port, redis_server
from tests.training.prepared import examples_of
from tests.twotower.conftest import Shop
from twotower import EmbedRequest, InputError, RecommendRequest, TwotowerError
from twotower.pipeline.pipelines import Step
from twotower.pipeline.runner import run_step
from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Evaluated, Judged, Validated
from twotower.simulator import simulate
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.privacy import LOOPBACK
from twotower_core.release_manifest import Manifest
from twotower_features.views import repo_folder
from twotower_serving.api.app import create_app
from twotower_serving.retrieval.reloader import ReleaseReloader
from twotower_training.evaluation.across_signatures import inputs_of
from twotower_training.evaluation.scoring import outcomes_of
from twotower_training.evaluation.splitting import default_split

pytestmark = pytest.mark.slow

USERS = {"repo": "features", "key": "customer_id", "features": {"visits:count": "number"}}
ITEMS = {"repo": "features", "key": "store_id", "features": {"sales:count": "number"}}
ORDERS, SALES = "user.visits:count", "item.sales:count"


def running_counts(events, key):
    """A row at the very time of each event, which counts that event: the classic leak."""
    rows = events.select(key, at="created_at").unique().sort("at", key)
    return rows.with_columns(count=pl.int_range(1, pl.len() + 1).over(key))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Users from Feast alone, and items from Feast beside their catalogue."""
    world = simulate(events=1500, users=60, items=50, cities=1, days=40, end=END)
    shop = Shop(world.write(tmp_path_factory.mktemp("feast")))
    company = Company(shop.path.parent / "features")
    company.add("visits", running_counts(world.events, "customer_id"))
    company.add("sales", running_counts(world.events, "store_id"))
    company.materialize()
    shop.configure(users={"feast": USERS}, model={"dimensions": 8}, gate={"min_sessions": 20})
    shop.edit("items", feast=ITEMS)
    files = company.files()
    assert shop.run().result(Judged).verdict.outcome == "promote"
    assert company.files() == files
    manifest = Manifest.read(shop.project.registry.download("1", "model") / "artifacts/release")
    assert (manifest.format, list(manifest.signature.feast_columns)) == (3, [SALES, ORDERS])
    return shop


@pytest.fixture
def shop(trained, tmp_path):
    return Shop(shutil.copytree(trained.path.parent, tmp_path / "shop") / trained.path.name)


@pytest.fixture
def company(shop):
    return Company(shop.path.parent / "features")


def validated(shop, pipeline):
    run_step(shop.path, pipeline, "one", Step.validate, cutoff=None)
    run = Run.resume(shop.project.spec, pipeline, "one")
    assert run.spec.folder == shop.path.parent
    return run


def market_of(shop):
    """The tables as the steps after `validate` get them, in another process."""
    return validated(shop, "retrain").market.sample


def asked(shop, **fields):
    return shop.request | {"time": datetime.now(UTC).replace(hour=23) + timedelta(days=1)} | fields


def scores(live, request):
    feed = live.recommend(RecommendRequest(**request, k=5))
    assert feed["items"]
    return feed["degraded"], pytest.approx([item["score"] for item in feed["items"]], abs=1e-4)


def batch_scores(live, *requests):
    return live.recommend_batch(pl.DataFrame(requests), 5)["score"].to_list()


def test_a_value_written_at_or_after_a_session_never_reaches_its_example(shop, company):
    late = pl.read_parquet(company.repo / "visits.parquet").with_columns(created="at")
    backfill = late.with_columns(count=pl.lit(-1, pl.Int64), created=END + timedelta(days=1))
    company.add("visits", pl.concat([late, backfill]))
    market = market_of(shop)
    log, sessions, split = market.log, market.sessions, default_split(market)

    def earlier(times, moment):
        return len(np.unique(times[times < moment])) or None

    expected = [
        earlier(log.time[log.offsets[user] : log.offsets[user + 1]], start)
        for user, start in zip(sessions.user, sessions.requests.time, strict=True)
    ]
    assert sessions.requests.columns[ORDERS].to_list() == expected
    other = Market(market.spec, Dataset(**vars(market.dataset)))
    assert inputs_of(sessions, market, other, 5)[0][ORDERS].to_list() == expected

    examples, rows = examples_of(market, split), np.arange(len(market.catalogue))
    encode, timeline = examples.start.vocabulary.encode, examples.timeline
    assert {ORDERS, SALES} <= set(examples.start.inputs.columns)
    for period, start in enumerate(timeline.times[:-1]):
        later = (examples.block(each) for each in examples.blocks if each.period >= period)
        assert all((block.sessions.requests.time >= start).all() for block in later)
        sales = pl.Series([earlier(log.time[log.item == row], start) for row in rows], dtype=float)
        wanted = encode(market.catalogue.items.to_dict() | {SALES: sales}, len(rows))
        np.testing.assert_equal(vars(examples.items_in(period, rows)), vars(wanted))

    def outcomes(since):
        """The held-out results if items' values from a time on, and today's, were others."""
        (sales,), dataset = market.dataset.item_logs, market.dataset
        changed = pl.when(pl.col("time") >= since).then(0.0).otherwise(SALES).alias(SALES)
        items = dataset.items.with_columns(pl.col(SALES).reverse())
        parts = vars(dataset) | {"items": items, "item_logs": (sales.with_columns(changed),)}
        return outcomes_of(Market(market.spec, Dataset(**parts)), split, release)

    release = shop.project.registry.load_scored("1")
    assert outcomes(split).equals(outcomes_of(market, split, release))
    assert not outcomes(0).equals(outcomes(split))


def test_past_vectors_read_the_values_of_their_time_and_no_later_one(shop, company):
    moment = END - timedelta(days=10)
    request = shop.request | {"time": moment, "item_id": shop.table("events")["store_id"].mode()[0]}

    def vectors(changed):
        """The query's and the item's, if both views' counts were 0 in some rows."""
        for view, rows in views.items():
            company.add(view, rows.with_columns(count=pl.when(changed).then(0).otherwise("count")))
        found = shop.project.embed([request])
        return np.array([found["vector"][0], found["item_vector"][0]])

    views = {
        view: pl.read_parquet(company.repo / f"{view}.parquet") for view in ("visits", "sales")
    }
    unchanged = vectors(pl.lit(False))
    np.testing.assert_allclose(vectors(pl.col("at") >= moment), unchanged, atol=1e-6)
    assert (np.abs(vectors(pl.col("at") < moment) - unchanged).max(axis=1) > 1e-3).all()


def test_every_path_reads_the_users_value_of_its_time(shop, company):
    import mlflow

    now, past, project = asked(shop), shop.request, shop.project
    user = now["user_id"]
    past["time"] = datetime.fromisoformat(past["time"])
    with project.open(search="memory") as live:
        degraded, before = scores(live, now)
        assert (degraded, batch_scores(live, now)) == ([], before)
        vector = live.embed(EmbedRequest(**now))["vector"]

        # The online store has only a later value. A batch finds the earlier one offline.
        degraded, without = scores(live, past)
        then = batch_scores(live, past)
        assert degraded == ["feast"] and then != without
        visits = pl.read_parquet(company.repo / "visits.parquet").filter(customer_id=user)
        company.push("visits", **visits.filter(pl.col("at") < past["time"]).row(-1, named=True))
        assert scores(live, past) == ([], then)
        assert batch_scores(live, now, past) == pytest.approx([*batch_scores(live, now), *then])

        company.push("visits", customer_id=user, at=END, count=1)
        assert batch_scores(live, now) != before

    model = mlflow.pyfunc.load_model(str(project.registry.download("1", "model")))
    from feast import FeatureStore

    names = [f"user_history:{name}" for name in ("item_ids", "times", "kinds", "lats", "lons")]
    ours = FeatureStore(str(repo_folder(project.spec, project.settings)))
    row = ours.get_online_features(names, [{"user_id": user}]).to_dict()
    row |= {name: [value] for name, value in now.items()} | {"visits__count": [visits.height]}
    assert model.predict(row)[0] == pytest.approx(vector, abs=1e-4)


def test_a_refresh_takes_in_new_values_and_keeps_the_old_through_an_outage(shop, company):
    def vectors(name):
        folder = repo_folder(project.spec, project.settings) / "embeddings"
        return dict(pl.read_parquet(folder / f"{name}.parquet").select(pl.first(), "vector").rows())

    def changed(name, before):
        return [
            id
            for id, vector in vectors(name).items()
            if not np.allclose(vector, before[id], atol=1e-5)
        ]

    project, user, events = shop.project, shop.request["user_id"], shop.table("events")
    item = min({*events["store_id"]} - {*events.filter(customer_id=user)["store_id"]})
    users, items = vectors("users"), vectors("items")
    company.push("visits", customer_id=user, at=END, count=1)
    company.push("sales", store_id=item, at=END, count=1000)
    project.refresh()
    assert changed("items", items) == [item]
    assert {*changed("users", users)} - {*events.filter(store_id=item)["customer_id"]} == {user}

    with project.open(search="memory") as live:
        index = live.index.name
    (company.repo / "online.db").unlink()
    validated(shop, "features")
    with pytest.raises(TwotowerError, match="Cannot read the online store of `items") as outage:
        project.refresh()
    assert not isinstance(outage.value, InputError)
    company.add("sales", pl.read_parquet(company.repo / "sales.parquet"))
    with pytest.raises(TwotowerError, match="no row of the view `sales`"):
        project.refresh()
    with project.open(search="memory") as live:
        assert live.index.name == index


def test_a_store_that_is_down_or_hangs_degrades_answers_until_it_is_back(shop, company, tmp_path):
    port, project = free_port(), shop.project
    company.configure(online_store={"type": "redis", "connection_string": f"{LOOPBACK}:{port}"})
    with redis_server(tmp_path, port):
        company.materialize()
    request = asked(shop)
    request["time"] = request["time"].isoformat()

    def degraded():
        feed = client.post("/v1/recommend", json=request).raise_for_status().json()
        assert feed["items"] and not feed["cold"]
        return feed["degraded"]

    reloader = ReleaseReloader(project.spec, project.settings, "champion", "memory")
    with TestClient(create_app(reloader), f"http://{LOOPBACK}") as client:
        assert degraded() == client.get("/readyz").json()["degraded"] == ["feast"]
        with pytest.raises(TwotowerError, match="Cannot read the online store of `users"):
            batch_scores(reloader.retriever(), asked(shop))
        with redis_server(tmp_path, port) as redis:
            eventually(lambda: not degraded(), 60)
            redis.send_signal(signal.SIGSTOP)
            began = time.monotonic()
            assert [degraded() for _ in range(20)] == [["feast"]] * 20
            assert time.monotonic() - began < 10  # Only the first waited.
            redis.send_signal(signal.SIGCONT)
            eventually(lambda: not degraded(), 60)


def test_a_store_that_stays_slow_holds_up_no_further_request(shop, monkeypatch):
    from twotower_features.feast_inputs.client import FeastClient

    project, online, pings = shop.project, FeastClient.online, []

    def slowly(self, ids, *rest):
        pings.extend(ids.filter(ids == "0"))
        time.sleep(0.2)
        return online(self, ids, *rest)

    with project.open(search="memory") as live:
        with monkeypatch.context() as slow:
            slow.setattr(FeastClient, "online", slowly)
            slow.setattr("twotower_serving.retrieval.feast_features._REQUEST_SECONDS", 0.05)
            assert scores(live, asked(shop))[0] == ["feast"]
            eventually(lambda: len(pings) > 2, 60)
            assert not live.feast.working
        eventually(lambda: not scores(live, asked(shop))[0], 60)


def test_an_erased_user_is_neither_looked_up_nor_stored(shop, monkeypatch):
    from twotower_features.feast_inputs.client import FeastClient

    request, looked_up, online = asked(shop), set(), FeastClient.online
    monkeypatch.setattr(
        FeastClient,
        "online",
        lambda self, ids, *rest: looked_up.update(ids) or online(self, ids, *rest),
    )
    shop.project.erase(request["user_id"])
    with shop.project.open(search="memory") as live:
        assert scores(live, request) == ([], batch_scores(live, request))
        batch_scores(live, request, request | {"user_id": "another"})
    (log,) = market_of(shop).dataset.user_logs
    assert "another" in looked_up
    assert request["user_id"] not in {*looked_up, *log["id"]}


def test_an_edit_changes_no_answer_until_its_model_is_promoted(shop, company):
    def answer():
        with shop.project.open(search="memory") as live:
            degraded, found = scores(live, request)
            assert not degraded
            return found.expected

    request = asked(shop)
    before = answer()
    items = shop.project.spec.items.model_dump(exclude={"feast"}, exclude_none=True)
    profiles = {"path": "users.parquet", "id": "customer_id", "features": {"plan": "category"}}
    other = Company(shop.path.parent / "other")
    other.add("tiers", running_counts(shop.table("events"), "customer_id"))
    other.materialize()
    feast = USERS | {"repo": "other", "features": {"tiers:count": "category"}}
    shop.configure(users=profiles | {"feast": feast}, items=items)
    shop.edit("gate", approval="manual", confidence=0.9999)
    assert answer() == before
    online = (company.repo / "online.db").rename(company.repo / "away.db")
    with pytest.raises(TwotowerError, match="It is being served") as outage:
        validated(shop, "refresh")
    assert not isinstance(outage.value, InputError)
    online.rename(company.repo / "online.db")

    record = shop.run()
    assert "champion" in record.result(Evaluated).evaluation.overall.metrics
    assert answer() == before
    shop.project.promote()
    assert answer() != before
    inputs = shop.project.registry.load("2").inputs.columns
    assert {name for name in inputs if "user." in name} == {"user.plan", "user.tiers:count"}

    (company.repo / "online.db").unlink()  # Only the previous champion still reads this store.
    result = validated(shop, "refresh").record.result(Validated)
    assert result.lapsed == ["1"]
    assert "Cannot read the online store of `items.feast`" in result.data.warnings[-1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (pl.col("customer_id") + "x", "no row for any id"),
        (
            pl.lit(datetime.now(UTC)).alias("created"),
            "no value of `count` at the time of any event",
        ),
    ],
)
def test_features_that_reach_no_session_are_refused(shop, company, change, message):
    company.add("visits", pl.read_parquet(company.repo / "visits.parquet").with_columns(change))
    with pytest.raises(InputError, match=message):
        shop.project.check()


def test_a_feature_that_begins_after_the_split_is_refused(shop, company):
    sales = pl.read_parquet(company.repo / "sales.parquet")
    company.add("sales", sales.filter(pl.col("at") > END - timedelta(days=2)))
    shop.configure(items={"feast": ITEMS})
    shop.edit("events", location=None)
    with pytest.raises(InputError, match="`sales:count` has no value for any session before"):
        shop.run(accept_changes=True)
