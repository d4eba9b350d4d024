"""What features from a company's own Feast repository cost: the as-of join, and each request.

The market is simulated. Its one view has a row at each of a user's sessions, with a feature of each
kind. Redis needs `redis-server`.
"""

import argparse
import contextlib
import io
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path

import polars as pl
import yaml
from fastapi.testclient import TestClient
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, ValueType, types

from benchmarks.features import END, STORES, seconds
from twotower import Project
from twotower.simulator import simulate
from twotower_core.data.feature_log import values_as_of
from twotower_core.privacy import LOOPBACK
from twotower_core.spec.signature import UserInputs
from twotower_features.feast_inputs.client import FeastClient
from twotower_serving.api.app import create_app
from twotower_serving.retrieval.reloader import ReleaseReloader

FIELDS = {"orders": types.Int64, "tier": types.String, "likes": types.Array(types.String)}
FEATURES = {"stats:orders": "number", "stats:tier": "category", "stats:likes": "tags"}
INPUTS = {"key": "customer_id", "features": FEATURES}
REQUESTS = 500

Times = tuple[float, float]  # Seconds on the clock, and of this process's CPU.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1_000_000)
    parser.add_argument("--stores", nargs="*", choices=STORES, default=list(STORES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # Feast and dask warn about each other.

    print("| what | time | CPU |\n| --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        if options.sessions:
            joining(options.sessions, Path(folder, "joining"))
        if options.stores:
            serving(options.stores, Path(folder, "serving"))


def joining(count: int, repo: Path) -> None:
    """Each user has 20 sessions, scattered over a year."""
    row = pl.int_range(count)
    sessions = pl.select(
        customer_id=(row // 20).cast(pl.String),
        at=END - pl.duration(seconds=row.hash(0) % (365 * 86_400)),
    ).sort("at")
    write_repo(repo, sessions, None)
    ids, at = sessions["customer_id"], sessions["at"].dt.epoch("us").to_numpy()
    client, logs = FeastClient(repo, UserInputs.model_validate({"feast": INPUTS})), []
    (view,) = client.views
    reading = timed(lambda: logs.append(client.offline(view, ids.unique(), at[0], at[-1])))
    report(f"reading a view of {count:,} rows", [reading])
    report(f"joining it to {count:,} sessions", [timed(partial(values_as_of, logs, ids, at))])


def serving(stores: list[str], folder: Path) -> None:
    simulation = simulate(6000, users=200, items=150, end=END)
    path, repo = simulation.write(folder), folder / "features"
    users = {"users": {"feast": INPUTS | {"repo": repo.name}}}
    path.write_text(yaml.safe_dump(yaml.safe_load(path.read_text()) | users))
    sessions = simulation.events.select("customer_id", at="created_at").unique().sort("at")
    project = Project(path)
    for name in stores:
        with STORES[name](folder) as url, contextlib.redirect_stdout(io.StringIO()):
            write_repo(repo, sessions, url).materialize(END - timedelta(days=365), END)
            if not project.registry.aliases():
                project.run(local=True)
            without, looked_up = request_times(project, sessions["customer_id"][0])
        report("a feed without the lookup", without)
        report(f"a feed with the lookup in {name}", looked_up)


def request_times(project: Project, user: str) -> list[list[Times]]:
    """The times of one release's HTTP answers, in turn without the lookup and with it."""
    reloader = ReleaseReloader(project.spec, project.settings, "challenger", "memory")
    with TestClient(create_app(reloader), f"http://{LOOPBACK}") as client:
        retriever = reloader.retriever()
        post: Callable[[], object] = partial(client.post, "/v1/recommend", json={"user_id": user})
        times: dict[object, list[Times]] = {None: [], retriever.feast: []}
        for _ in range(REQUESTS):
            for retriever.feast, taken in times.items():
                taken.append(timed(post))
        assert client.post("/v1/recommend", json={"user_id": user}).json()["degraded"] == []
    return list(times.values())


def timed(work: Callable[[], object]) -> Times:
    start = time.process_time()
    return seconds(work), time.process_time() - start


def report(what: str, times: list[Times]) -> None:
    wall, cpu = (1000 * statistics.median(each) for each in zip(*times, strict=True))
    print(f"| {what} | {wall:,.2f} ms | {cpu:,.2f} ms |", flush=True)


def write_repo(repo: Path, sessions: pl.DataFrame, redis_url: str | None) -> FeatureStore:
    online = {"type": "sqlite", "path": "online.db"}
    if redis_url:
        online = {"type": "redis", "connection_string": redis_url.removeprefix("redis://")}
    config = {"project": "company", "provider": "local", "registry": "registry.db"}
    repo.mkdir(exist_ok=True)
    (repo / "feature_store.yaml").write_text(yaml.safe_dump(config | {"online_store": online}))

    orders = pl.int_range(pl.len()).over("customer_id")
    tier = pl.format("tier {}", orders // 5)
    rows = sessions.with_columns(orders=orders, tier=tier, likes=pl.concat_list(tier, pl.lit("x")))
    rows.write_parquet(repo / "stats.parquet")
    customer = Entity(name="customer_id", value_type=ValueType.STRING)
    view = FeatureView(
        name="stats",
        entities=[customer],
        schema=[Field(name=name, dtype=dtype) for name, dtype in FIELDS.items()],
        source=FileSource(path="stats.parquet", timestamp_field="at"),
    )
    store = FeatureStore(str(repo))
    store.apply([customer, view])
    return store


if __name__ == "__main__":
    main()
