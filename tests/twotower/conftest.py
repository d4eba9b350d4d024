import shutil
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import polars as pl
import pytest
import yaml

from tests.conftest import END
from tests.s3 import bucket  # noqa: F401
from twotower import Project, RecommendRequest
from twotower_serving.index.milvus import lite

EARLY = END - timedelta(days=12)


@dataclass(frozen=True)
class Shop:
    """A spec whose exports a test can change between runs."""

    path: Path

    @property
    def project(self):
        return Project(self.path)

    def copy_to(self, folder):
        return Shop(shutil.copytree(self.path.parent, folder / "shop") / self.path.name)

    def table(self, name):
        return pl.read_parquet(self.path.with_name(f"{name}.parquet"))

    def export(self, name, frame):
        frame.write_parquet(self.path.with_name(f"{name}.parquet"))

    def configure(self, **sections):
        self.path.write_text(yaml.safe_dump(yaml.safe_load(self.path.read_text()) | sections))

    def edit(self, table, **keys):
        self.configure(**{table: yaml.safe_load(self.path.read_text())[table] | keys})

    def run(self, **options):
        return self.project.run(local=True, **options).record

    def feed(self, **fields):
        """What an early, busy user is offered where and when they last ordered."""
        with self.project.open(search="memory") as live:
            return live.recommend(RecommendRequest(**self.request | {"k": 500} | fields))

    @property
    def request(self):
        events = self.table("events").filter(pl.col("created_at") < EARLY).sort("created_at")
        busiest = events["customer_id"].value_counts().sort("count", "customer_id")[-1, 0]
        last = events.filter(customer_id=busiest).row(-1, named=True)
        time = last["created_at"].isoformat()
        return {"user_id": busiest, "lat": last["lat"], "lon": last["lon"], "time": time}


@pytest.fixture(scope="session")
def early_shop(simulation, training_once, tmp_path_factory):
    """Version 1 is live, and twelve days of newer events have been exported since."""
    shop = Shop(simulation.write(tmp_path_factory.mktemp("shop")))
    shop.configure(gate={"min_sessions": 100})
    events = shop.table("events")
    shop.export("events", events.filter(pl.col("created_at") < EARLY))
    with training_once():
        shop.run()
    shop.export("events", events)
    return shop


@pytest.fixture
def shop(early_shop, training_once, tmp_path):
    with training_once():
        yield early_shop.copy_to(tmp_path)


@pytest.fixture
def one_milvus(shop):
    """Keeps the shop's Milvus up, as a server would, so that each command need not start it."""
    with lite.connect(shop.project.settings):
        yield
