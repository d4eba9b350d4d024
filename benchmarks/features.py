"""Materialization, hourly updates, lookups and training examples, beside stock Feast.

Stock Feast is handed finished feature files and the same views, so it only loads or joins them.
Our times start from the clean tables, and include computing the features and the offline snapshot.
Neither side pays for `import feast`. The market is simulated. Redis needs `redis-server`.
"""

import argparse
import contextlib
import io
import shutil
import socket
import statistics
import subprocess
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import redis
from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType, types

from benchmarks.in_memory import stored
from twotower.simulator import simulate
from twotower_core.data.clock import to_micros
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.privacy import LOOPBACK
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.lookup.users import UserStore
from twotower_features.materialization.materialize import materialize
from twotower_features.views import USER_HISTORY, repo_folder

END = datetime(2025, 6, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)
LISTS = ("item_ids", "times", "kinds", "lats", "lons")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--users", type=int, default=100_000)
    parser.add_argument("--events-per-user", type=int, default=10)
    parser.add_argument("--example-events", type=int, default=1_000_000)
    parser.add_argument("--feast-example-events", type=int, default=100_000)
    parser.add_argument("--stores", nargs="*", choices=STORES, default=list(STORES))
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # Feast and dask warn about each other.

    print(
        "| what | twotower | baseline | the baseline is | ratio |\n| --- | --- | --- | --- | --- |"
    )
    spec, dataset = simulated(options.users * options.events_per_user, options.users)
    for name in options.stores:
        with tempfile.TemporaryDirectory() as folder, STORES[name](Path(folder)) as url:
            # First, so that Feast's lazy imports are not counted in a full materialization.
            looking_up(name, spec, dataset, Settings(home=Path(folder, "lookups"), redis_url=url))
            materializing(name, spec, dataset, Settings(home=Path(folder, "ours"), redis_url=url))
    training_examples(options.example_events, options.feast_example_events)


def materializing(store: str, spec: Spec, dataset: Dataset, settings: Settings) -> None:
    full = seconds(partial(materialize, stored(Market(spec, dataset), settings), settings, END))
    stock = stock_store(spec, settings)

    updates = []
    for hour in range(1, 4):
        dataset = an_hour_later(spec, dataset, END + hour * HOUR)
        market = stored(Market(spec, dataset), settings)
        updates.append(seconds(partial(materialize, market, settings, END + hour * HOUR)))
    with contextlib.redirect_stdout(io.StringIO()):
        theirs = seconds(lambda: stock.materialize(END - HOUR, END + HOUR))

    size = f"{len(dataset.users):,} users, {len(dataset.events):,} events"
    report(f"materializing {size}, {store}", full, theirs, "`FeatureStore.materialize`")
    report(f"an update to 1% of users, {store}", statistics.median(updates), full, "our full one")


def stock_store(spec: Spec, settings: Settings) -> FeatureStore:
    """A copy of our offline files and views, with an empty online store made by Feast."""
    ours, folder = FeatureStore(str(repo_folder(spec, settings))), settings.folder("stock")
    shutil.copytree(ours.repo_path / "offline", folder / "offline")
    online = ours.config.online_store.model_dump(include={"type", "path", "connection_string"})
    stock = empty_store(folder, online)
    views = [view for view in ours.list_feature_views() if "embedding" not in view.name]
    stock.apply([*ours.list_entities(), *views])
    return stock


def an_hour_later(spec: Spec, dataset: Dataset, cutoff: datetime) -> Dataset:
    """One user in a hundred has ordered again."""
    last = dataset.events.unique("user", keep="last", maintain_order=True)
    new = last.sample(len(dataset.users) // 100, seed=cutoff.hour).with_columns(
        time=pl.lit(cutoff - HOUR / 2)
    )
    return Dataset.of(spec, pl.concat([dataset.events, new]), dataset.items, dataset.users)


def looking_up(store: str, spec: Spec, dataset: Dataset, settings: Settings) -> None:
    spec = spec.model_copy(update={"name": "lookups"})
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"history": 1500})})
    sizes = (100, 1500)
    events = pl.concat(
        dataset.events.head(size).with_columns(user=pl.lit(str(size))) for size in sizes
    )
    profiles = dataset.users.head(len(sizes)).with_columns(id=pl.Series(sizes).cast(pl.String))
    market = Market(spec, Dataset.of(spec, events, dataset.items, profiles))
    materialize(stored(market, settings), settings, END)

    ours, stock = UserStore(spec, settings), FeatureStore(str(repo_folder(spec, settings)))
    names = [f"{USER_HISTORY.name}:{name}" for name in LISTS]
    names += [f"user_profile:{name}" for name in spec.users.features]
    now = np.array([to_micros(END)])
    for user in map(str, sizes):
        read = partial(ours.read, [user], now, market.catalogue, spec.signature)

        def get(user: str = user) -> object:
            return stock.get_online_features(names, [{"user_id": user}]).to_dict()

        medians = [statistics.median(seconds(each) for _ in range(300)) for each in (read, get)]
        report(f"reading a user with {user} events, {store}", *medians, "`get_online_features`")


def training_examples(events: int, feast_events: int) -> None:
    def ours(spec: Spec, dataset: Dataset) -> float:
        market = Market(spec, dataset)
        return seconds(lambda: market.sessions.history(market.log, spec.model.history))

    spec, dataset = simulated(feast_events, feast_events // 20)
    with tempfile.TemporaryDirectory() as folder:
        theirs = seconds(point_in_time_join(Market(spec, dataset), Path(folder)))
    baseline = "`get_historical_features`"
    report(f"training examples for {feast_events:,} events", ours(spec, dataset), theirs, baseline)
    report(
        f"training examples for {events:,} events",
        ours(*simulated(events, events // 20)),
        theirs * events / feast_events,
        "at least the row above, scaled linearly",
    )


def point_in_time_join(market: Market, folder: Path) -> Callable[[], object]:
    """Feast's way to the same examples: the history after each session, joined as of a start.

    A history is packed into one value, since Feast's file store joins lists many times slower.
    """
    log, sessions = market.log, market.sessions
    last = sessions.events[sessions.offsets[1:] - 1]
    after = log.history(sessions.user, last + 1, market.spec.model.history)
    flat = np.rec.fromarrays([after.item, after.time, after.weight, after.lat, after.lon])
    rows = pl.DataFrame({"packed": [own.tobytes() for own in np.split(flat, after.offsets[1:-1])]})
    users, utc = log.user_ids.gather(sessions.user), pl.Datetime("us", "UTC")
    stamps = pl.Series(log.time[last] + 1).cast(utc)  # Feast joins on `<=`.
    rows.with_columns(user_id=users, known=stamps).write_parquet(folder / "history.parquet")

    user = Entity(name="user", join_keys=["user_id"], value_type=ValueType.STRING)
    view = FeatureView(
        name="history",
        entities=[user],
        schema=[Field(name="packed", dtype=types.Bytes)],
        source=FileSource(path="history.parquet", timestamp_field="known"),
    )
    store = empty_store(folder, {"type": "sqlite", "path": "online.db"})
    store.apply([user, view])
    starts = pl.Series(sessions.requests.time).cast(utc)
    labels = pl.DataFrame({"user_id": users, "event_timestamp": starts}).to_pandas()
    return lambda: store.get_historical_features(labels, ["history:packed"]).to_df()


def empty_store(folder: Path, online: dict[str, str]) -> FeatureStore:
    config = RepoConfig(
        project="stock",
        provider="local",
        registry="registry.db",
        online_store=online,
        repo_path=folder,
    )
    return FeatureStore(str(folder), config)


def simulated(events: int, users: int) -> tuple[Spec, Dataset]:
    simulation = simulate(events, users, items=max(200, users // 20), end=END)
    return simulation.spec, simulation.dataset()


@contextlib.contextmanager
def redis_server(folder: Path) -> Iterator[str]:
    with socket.socket() as listener:
        listener.bind((LOOPBACK, 0))
        port = listener.getsockname()[1]
    command = ["redis-server", "--bind", LOOPBACK, "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            patience = redis.retry.Retry(redis.backoff.ConstantBackoff(0.1), retries=100)
            redis.Redis(LOOPBACK, port, retry=patience).ping()
            yield f"redis://{LOOPBACK}:{port}"
        finally:
            process.kill()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def report(what: str, ours: float, theirs: float, baseline: str) -> None:
    shown = [f"{each:.2f} s" if each > 0.02 else f"{each * 1000:.2f} ms" for each in (ours, theirs)]
    print(f"| {what} | {shown[0]} | {shown[1]} | {baseline} | {theirs / ours:.1f}x |", flush=True)


STORES = {"SQLite": lambda folder: contextlib.nullcontext(), "Redis": redis_server}

if __name__ == "__main__":
    main()
