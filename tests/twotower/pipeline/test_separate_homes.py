"""With Redis, MLflow and a storage, a home is only a cache: each step here gets a new one."""

import itertools
import json
import shutil
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import pandas as pd
import polars as pl
import pytest
import redis

from tests.s3 import SECRET
from tests.services import free_port, redis_server
from tests.twotower.conftest import EARLY, Shop
from tests.twotower.pipeline.traces import search_for
from twotower import InputError, TwotowerError
from twotower.pipeline.pipelines import PIPELINES, Step
from twotower.pipeline.runner import run_step
from twotower_core.settings import Settings
from twotower_features.views import repo_folder
from twotower_serving.index.milvus import lite
from twotower_serving.index.snapshots import current_name

pytestmark = pytest.mark.slow

PASSWORD = "redis-Secret-4711"
FEATURES = ["user_history:item_ids", "user_history:event_count", "user_profile:plan"]
RULE = {"type": "expect_table_row_count_to_equal", "kwargs": {"value": 1}}


@dataclass
class Homes:
    """Gives the shop's commands a new, empty home whenever asked."""

    shop: Shop
    folder: Path
    monkeypatch: pytest.MonkeyPatch
    numbers = itertools.count()

    def renew(self):
        self.monkeypatch.setenv("TWOTOWER_HOME", str(self.folder / str(next(self.numbers))))

    @property
    def project(self):
        self.renew()
        return self.shop.project

    def run(self, pipeline):
        run_id = f"run-{next(self.numbers)}"
        for step in PIPELINES[pipeline]:
            self.renew()
            _, record = run_step(self.shop.path, pipeline, run_id, step, cutoff=None, local=True)
        return record


def looked_up(project, users, times):
    """What Feast's own client finds, online and as of some times."""
    from feast import FeatureStore

    store = FeatureStore(str(repo_folder(project.spec, project.settings)))
    labels = pd.DataFrame(itertools.product(users, times), columns=["user_id", "event_timestamp"])
    past = store.get_historical_features(labels, FEATURES).to_arrow().drop("event_timestamp")
    online = store.get_online_features(FEATURES, [{"user_id": user} for user in users])
    return online.to_dict(), past.to_pydict()


def add_rule(state, rule):
    suite = json.loads(state.read("gx/expectations/items.json"))
    suite["expectations"].append(rule)
    state.write("gx/expectations/items.json", json.dumps(suite).encode())


@pytest.fixture
def services(tmp_path, monkeypatch):
    """A function that sets the variables of a Redis, an MLflow database and a Milvus."""
    with ExitStack() as running:

        def start(storage_uri):
            port = free_port()
            running.enter_context(redis_server(tmp_path, port, "--requirepass", PASSWORD))
            milvus = running.enter_context(lite.connect(Settings(home=tmp_path / "milvus")))
            monkeypatch.setenv("TWOTOWER_MILVUS_URI", milvus)
            monkeypatch.setenv("TWOTOWER_REDIS_URL", f"redis://:{PASSWORD}@127.0.0.1:{port}/0")
            monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / 'mlflow.db'}")
            monkeypatch.setenv("TWOTOWER_STORAGE_URI", storage_uri)

        yield start


@pytest.fixture(params=["folder", "bucket"])
def storage(request, tmp_path):
    """The address of a storage, and the folder in which its files can be seen."""
    if request.param == "folder":
        return str(tmp_path / "storage"), tmp_path / "storage"
    bucket = request.getfixturevalue("bucket")
    return f"{bucket.url}/twotower", bucket.folder


def test_every_step_in_a_new_home_does_what_one_home_does(
    shop,
    services,
    storage,
    tmp_path,
    monkeypatch,
    cli,
):
    events, erased = shop.table("events"), shop.request["user_id"]
    users = sorted(set(events["customer_id"]))
    alone = [datetime.now(UTC)]
    shop.project.materialize()
    alone.append(datetime.now(UTC))
    expected = looked_up(shop.project, users, alone)
    assert len(set(expected[1]["event_count"])) > 10

    shutil.rmtree(shop.project.settings.home)
    address, stored = storage
    services(address)
    homes = Homes(shop, tmp_path / "homes", monkeypatch)
    shop.export("events", events.filter(pl.col("created_at") < EARLY))
    assert homes.run("retrain").verdict.outcome == "promote"
    times = [datetime.now(UTC)]
    shop.export("events", events)
    homes.run("features")
    times.append(datetime.now(UTC))
    assert looked_up(homes.project, users, times) == expected

    shop.configure(gate={"min_sessions": 100, "approval": "manual"})
    spec, second = shop.project.spec, homes.run("retrain")
    assert (second.champion, second.verdict.outcome) == ("1", "await approval")
    homes.project.registry.point("champion", "2")
    homes.run("features")
    assert current_name(spec, homes.project.settings) == second.snapshot
    state = homes.project.settings.state(spec)
    moves = [(each["version"], each["by"]) for each in json.loads(state.read("promotions.json"))]
    assert moves == [("1", "gate"), ("2", "mlflow")]
    assert homes.run("refresh").snapshot > second.snapshot
    assert homes.project.rollback() == "1"
    assert homes.project.status().held
    assert homes.project.promote("2") == "2"
    assert homes.project.report().read_text().startswith("<!")
    assert homes.project.evaluate()
    homes.renew()
    assert shop.feed()["release"] == "2"

    homes.renew()
    run_step(shop.path, "features", "under way", Step.validate, cutoff=None)
    with pytest.raises(AssertionError):
        search_for([erased], stored)
    search_for([erased], homes.folder)
    homes.project.erase(erased)
    search_for([erased, PASSWORD, SECRET], stored)

    redis.from_url(shop.project.settings.redis_url).flushall()
    homes.run("features")
    homes.renew()
    _, repo, _ = cli("feast-repo", shop.path)
    assert PASSWORD in Path(repo.strip(), "feature_store.yaml").read_text()
    online, _ = looked_up(shop.project, users, times)
    counts = zip(users, expected[0]["event_count"], strict=True)
    assert online["event_count"] == [None if user == erased else count for user, count in counts]

    add_rule(state, RULE)
    with pytest.raises(InputError, match="expect_table_row_count_to_equal"):
        homes.run("features")

    redis.from_url(shop.project.settings.redis_url).shutdown(nosave=True)
    with pytest.raises(TwotowerError, match="Version 1 is the champion, but its vectors are not"):
        homes.project.rollback()
