"""The speed of /v1/recommend over HTTP, beside the usual wiring of the same parts.

The markets are simulated, with about 2,000 items in reach: `plain`; `hours`, with opening hours and
groups too; and `crowd`, where up to 100,000 items stand on one spot and all are in reach.
For a million items: `--items 1000000 --markets plain`.
"""

import argparse
import tempfile
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import orjson
import polars as pl
import psutil
import torch
from threadpoolctl import threadpool_limits
from twotower_serving.index.milvus.partitions import Partitions

from benchmarks import usual_wiring
from benchmarks.in_memory import stored
from benchmarks.ranking import BATCH, bare_top_k, cpu_micros
from benchmarks.traffic import Client, Server, latencies_ms, peak_rate, started
from twotower.simulator import simulate
from twotower.simulator.simulation import Simulation
from twotower_core.data.market import Market
from twotower_core.data.request_batch import Requests
from twotower_core.reach import candidates, reach
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.materialization.materialize import materialize
from twotower_serving.index.index import Index, build_index
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.snapshots import take_snapshot
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_serving.retrieval.retriever import Retriever
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit

K = 100
END = datetime(2025, 6, 1, tzinfo=UTC)
ROUTE = "/v1/recommend"


@dataclass(frozen=True)
class Speed:
    p50_ms: float
    cpu_ms: float  # Of the server and of Milvus, for each request.
    rate: float


def simulation_of(name: str, items: int, events: int) -> Simulation:
    full = name == "hours"
    items = min(items, 100_000) if name == "crowd" else items
    simulation = simulate(
        events, items=items, cities=12, end=END, in_reach=2000, hours=full, shelves=full
    )
    if name != "crowd":
        return simulation
    spot = {"lat": pl.lit(40.75), "lon": pl.lit(-73.95)}
    tables = {
        table: getattr(simulation, table).with_columns(**spot) for table in ("events", "items")
    }
    return replace(simulation, **tables)


def deploy(spec: Spec, settings: Settings, simulation: Simulation) -> Index:
    """What `twotower run` does, less the checks and the report."""
    market, registry = Market(spec, simulation.dataset()), Registry(spec, settings)
    release, folder = fit(market, default_split(market)).final, spec.folder / "model"
    release.save(folder / "artifacts" / "release")
    registry.point(CHAMPION, registry.register("benchmark", folder, folder, {}).number)
    materialize(stored(market, settings), settings, END)
    return build_index(spec, settings, "1", release, take_snapshot(market, settings, END))


def visits_of(simulation: Simulation) -> pl.DataFrame:
    """Each user comes back after the log ends, at the place and weekly hour of their last event."""
    last = simulation.events.unique("customer_id", keep="last", maintain_order=True)
    weeks = (END - pl.col("created_at")).dt.total_days() // 7 + 1
    visits = last.select(
        "lat",
        "lon",
        user_id="customer_id",
        time=pl.col("created_at") + weeks * timedelta(weeks=1),
        **({"group": "shelf"} if "shelf" in last else {}),
    )
    return visits.sample(fraction=1, shuffle=True, seed=0)


def as_requests(visits: pl.DataFrame, index: Index) -> list[Requests]:
    groups = visits.get_column("group", default=pl.repeat(None, len(visits), eager=True))
    requests = Requests(
        visits["time"].dt.epoch("us").to_numpy(),
        visits["lat"].to_numpy(),
        visits["lon"].to_numpy(),
        np.full(len(visits), np.inf),
        index.catalogue.shelves.codes(groups),
        {},
    )
    return [requests.take(at) for at in np.arange(len(visits))[:, None]]


def speed(server: Server, path: str, bodies: list[bytes], seconds: float) -> Speed:
    owners = [each for each in psutil.Process().children() if lite.__name__ in each.cmdline()]

    def cpu() -> float:
        return sum(sum(each.cpu_times()[:2]) for each in [server.process, *owners])

    latencies_ms(server, path, bodies, seconds / 5)
    before = cpu()
    latencies = latencies_ms(server, path, bodies, seconds)
    cpu_ms = 1000 * (cpu() - before) / len(latencies)
    return Speed(float(np.median(latencies)), cpu_ms, peak_rate(server, path, bodies, seconds / 2))


def overlap(server: Server, path: str, exact: Server, bodies: list[bytes]) -> float:
    def feeds(server: Server, path: str) -> list[set[str]]:
        client = Client(server)
        answers = [orjson.loads(client.post(path, body)) for body in bodies]
        assert not any(answer.get("degraded") for answer in answers)
        return [{item["id"] for item in answer["items"]} for answer in answers]

    pairs = zip(feeds(server, path), feeds(exact, ROUTE), strict=True)
    return float(np.mean([len(ours & best) / len(best) for ours, best in pairs if best]))


def bare_search_ms(milvus: Milvus, index: Index, requests: list[Requests]) -> float:
    partitions, times = Partitions.of(index.catalogue.cells), []
    for request, vector in zip(requests, index.items.vectors, strict=False):
        names, query = usual_wiring.covering(index, partitions, request), [vector.tolist()]
        start = time.perf_counter()
        milvus.client.search(index.name, query, limit=K, partition_names=names)
        times.append(time.perf_counter() - start)
    return 1000 * float(np.median(times))


def batch_us(
    spec: Spec, index: Index, visits: pl.DataFrame, near: list[np.ndarray]
) -> tuple[float, float, float]:
    """Ours from the online store to the frame of ids, and numpy's top k alone in two ways.

    The first is over each request's own rows in reach. The floor has 256 share one ready matrix.
    """
    in_reach = max(int(np.mean([len(rows) for rows in near])), K)
    visits = visits.sample(min(20_000, 2 * 10**7 // in_reach), with_replacement=True, seed=0)
    vectors, near = index.items.vectors, [rows for rows in near if len(rows) >= K]
    batches = np.split(
        np.resize(vectors, (len(visits), vectors.shape[1])), range(BATCH, len(visits), BATCH)
    )
    with Retriever(spec, index.settings, index, "memory") as retriever:
        ours = cpu_micros(lambda: retriever.recommend_batch(visits, K))
    own = cpu_micros(lambda: [bare_top_k(vectors[:1], vectors.take(rows, 0), K) for rows in near])
    floor = cpu_micros(lambda: [bare_top_k(each, vectors[:in_reach], K) for each in batches])
    return ours / len(visits), own / len(near), floor / len(visits)


def rows_in_reach(index: Index, request: Requests) -> np.ndarray:
    rows = candidates(index.catalogue, request)
    return rows[reach(index.catalogue, request, rows).mask[0]]


def measure(name: str, simulation: Simulation, seconds: float) -> None:
    def row(what: str, ours: float, baseline: str, theirs: float, ratio: str) -> None:
        print(f"| {what} | {ours:,.2f} | {baseline} | {theirs:,.2f} | {ratio} |", flush=True)

    def lower(what: str, ours: float, baseline: str, theirs: float) -> None:
        ratio = f"{theirs / ours:.1f}x less" if ours <= theirs else f"{ours / theirs:.1f}x more"
        row(what, ours, baseline, theirs, ratio)

    with ExitStack() as stack:
        path = simulation.write(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        spec = Spec.load(path)
        settings = Settings(home=spec.folder / ".twotower")
        milvus = stack.enter_context(Milvus.connect(settings))
        index, visits = deploy(spec, settings, simulation), visits_of(simulation)
        usual_wiring.load_with_places(milvus.client, index)
        bodies = [orjson.dumps(visit | {"k": K}) for visit in visits.to_dicts()]
        requests, catalogue = as_requests(visits.head(50), index), index.catalogue
        near = [rows_in_reach(index, each) for each in requests]

        serve = "twotower", "serve", path, "--search"
        usual = stack.enter_context(started("benchmarks.usual_wiring", path))
        through, memory = (
            stack.enter_context(started(*serve, search, "--port"))
            for search in ("milvus", "memory")
        )
        ours, exact = (speed(server, ROUTE, bodies, seconds) for server in (through, memory))
        filtered, parted = (
            speed(usual, how, bodies, seconds) for how in ("/filter", "/partitions")
        )
        paced = latencies_ms(memory, ROUTE, bodies, 2 * seconds, exact.rate / 2)

        in_reach = np.mean([len(rows) for rows in near])
        print(f"\n`{name}`: {len(catalogue):,} items, {in_reach:,.0f} in reach, k={K}\n")
        print("| Figure | Ours | Baseline | Its figure | Ratio |\n| --- | --- | --- | --- | --- |")
        what, partitioned = "p50 through Milvus, ms", "usual wiring with partitions"
        lower(what, ours.p50_ms, "usual wiring with a filter", filtered.p50_ms)
        lower(what, ours.p50_ms, partitioned, parted.p50_ms)
        lower(what, ours.p50_ms, "bare partitioned search", bare_search_ms(milvus, index, requests))
        lower("p50 from memory, ms", exact.p50_ms, partitioned, parted.p50_ms)
        lower("CPU ms a request through Milvus", ours.cpu_ms, partitioned, parted.cpu_ms)
        lower("CPU ms a request from memory", exact.cpu_ms, partitioned, parted.cpu_ms)
        more = f"{exact.rate / parted.rate:.1f}x more"
        row("requests a second from memory", exact.rate, partitioned, parted.rate, more)
        p50, p99 = np.percentile(paced, [50, 99])
        lower("p99 from memory at half that rate, ms", p99, "p50 at that rate", p50)
        shares = [
            overlap(server, route, memory, bodies[:30])
            for server, route in [(through, ROUTE), (usual, "/partitions")]
        ]
        row("share of the exact feed through Milvus", shares[0], partitioned, shares[1], "")
        whole, own, floor = batch_us(spec, index, visits, near)
        what = "batch from the store to ids, CPU µs a request"
        lower(what, whole, "numpy's top k over the request's candidates", own)
        lower(what, whole, "numpy's top k over one shared matrix", floor)


if __name__ == "__main__":
    markets = ["plain", "hours", "crowd"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=20_000)
    parser.add_argument("--markets", nargs="+", choices=markets, default=markets)
    parser.add_argument("--seconds", type=float, default=2.5, help="for each measurement")
    args = parser.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    for market in args.markets:
        measure(market, simulation_of(market, args.items, args.events), args.seconds)
