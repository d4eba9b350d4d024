"""The speed of /v1/recommend over HTTP, beside the usual wiring of the same parts.

It measures simulated markets, or your own spec. With TWOTOWER_MILVUS_URI set, it uses that server.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import orjson
import polars as pl
import psutil
import torch
from threadpoolctl import threadpool_limits

from benchmarks import usual_wiring
from benchmarks.in_memory import read_market, stored
from benchmarks.markets import MARKETS, write_market
from benchmarks.ranking import BATCH, bare_top_k, cpu_micros
from benchmarks.traffic import Client, Server, latencies_ms, peak_rate, started
from twotower_core.data.clock import to_datetime
from twotower_core.data.market import Market
from twotower_core.data.request_batch import Requests
from twotower_core.reach import candidates, reach
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.materialization.materialize import materialize
from twotower_serving.index.building import build_index
from twotower_serving.index.index import Index
from twotower_serving.index.lists import MANY_ITEMS
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.snapshots import make_current, take_snapshot
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_serving.retrieval.requests import RecommendRequest
from twotower_serving.retrieval.retriever import Retriever
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit

K, CLIENTS, ROUNDS, COMPARED_FEEDS = 100, 32, 5, 300
FEED, SIMILAR = "/v1/recommend", "/v1/similar"
MOST_ITEMS_UNPARTITIONED = 200_000  # Past this, Milvus Lite takes about a second for such a search.


def deploy(market: Market, settings: Settings) -> Index:
    """What `twotower run` does, less the checks and the report, unless the home has it already."""
    spec, end = market.spec, to_datetime(market.end)
    registry = Registry(spec, settings)
    if not registry.resolve(CHAMPION):
        folder = settings.folder("model")
        fit(market, default_split(market)).final.save(folder / "artifacts" / "release")
        materialize(stored(market, settings), settings, end)
        make_current(spec, settings, take_snapshot(market, settings, end).name)
        registry.point(CHAMPION, registry.register("benchmark", folder, folder, {}).number)
    return build_index(spec, settings, "1", registry.load("1"), market=market)


def visits_of(market: Market) -> pl.DataFrame:
    """Each user comes back after the log ends, at the place and weekly hour of their last event."""
    last = market.dataset.events.unique("user", keep="last", maintain_order=True)
    weeks = (to_datetime(market.end) - pl.col("time")).dt.total_days() // 7 + 1
    time = pl.col("time") + weeks * timedelta(weeks=1)
    visits = last.select("lat", "lon", "group", user_id="user", time=time)
    return visits.sample(fraction=1, shuffle=True, seed=0)


def as_requests(visits: pl.DataFrame, index: Index) -> list[Requests]:
    requests = Requests(
        visits["time"].dt.epoch("us").to_numpy(),
        visits["lat"].to_numpy(),
        visits["lon"].to_numpy(),
        np.full(len(visits), np.inf),
        index.catalogue.shelves.codes(visits["group"]),
        {},
    )
    return [requests.take(at) for at in np.arange(len(visits))[:, None]]


def medians_ms(timers: Mapping[str, Callable[[], np.ndarray]]) -> dict[str, float]:
    """Each one's median latency. They take turns, after a round to warm up."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(ROUNDS + 1)][1:]
    return {name: float(np.median(np.hstack([each[name] for each in rounds]))) for name in timers}


def overlap(
    server: Server, path: str, exact: Server, exact_path: str, bodies: list[bytes]
) -> float:
    def feeds(server: Server, path: str) -> list[set[str]]:
        with closing(Client(server)) as client:
            answers = [orjson.loads(client.post(path, body)) for body in bodies]
        assert not any(answer.get("degraded") for answer in answers)
        return [{item["id"] for item in answer["items"]} for answer in answers]

    pairs = zip(feeds(server, path), feeds(exact, exact_path), strict=True)
    return float(np.mean([len(ours & best) / len(best) for ours, best in pairs if best]))


def bare_search(milvus: Milvus, index: Index, requests: list[Requests]) -> Callable[[], np.ndarray]:
    """A timer of Milvus's client alone, asking for `K` hits in the lists around each request."""
    lists, layout = index.lists(), index.layout()
    narrowed = [usual_wiring.narrowing(index, lists, layout, each) for each in requests]
    queries = index.items.vectors[: len(requests), None].tolist()

    def latencies() -> np.ndarray:
        times = [time.perf_counter()]
        for query, where in zip(queries, narrowed, strict=True):
            milvus.client.search(index.name, query, limit=K, **where)
            times.append(time.perf_counter())
        return 1000 * np.diff(times)

    return latencies


def batch_us(
    spec: Spec, index: Index, visits: pl.DataFrame, near: list[np.ndarray]
) -> tuple[float, float, float]:
    """Ours from the online store to the frame of ids, and numpy's top k alone in two ways.

    The first is over each request's own rows in reach. The floor has 256 share one ready matrix.
    """
    in_reach = max(int(np.mean([len(rows) for rows in near])), K)
    visits = visits.sample(min(20_000, 2 * 10**7 // in_reach), with_replacement=True, seed=0)
    vectors, near = index.items.vectors, [rows for rows in near if len(rows) >= K][:20]
    batches = np.split(
        np.resize(vectors[:BATCH], (len(visits), vectors.shape[1])),
        range(BATCH, len(visits), BATCH),
    )
    with Retriever(spec, index.settings, index, "memory") as retriever:
        ours = cpu_micros(lambda: retriever.recommend_batch(visits, K))
    own = cpu_micros(lambda: [bare_top_k(vectors[:1], vectors.take(rows, 0), K) for rows in near])
    floor = cpu_micros(lambda: [bare_top_k(each, vectors[:in_reach], K) for each in batches])
    return ours / len(visits), own / len(near), floor / len(visits)


def share_asking_milvus(spec: Spec, index: Index, bodies: list[bytes]) -> float:
    """The share of feeds for which the default search calls Milvus. For some it does not pay."""
    with (
        Retriever(spec, index.settings, index, "milvus") as retriever,
        patch.object(Milvus, "search", autospec=True, side_effect=Milvus.search) as search,
    ):
        for body in bodies:
            retriever.recommend(RecommendRequest.parse(orjson.loads(body)))
    return search.call_count / len(bodies)


def rows_in_reach(index: Index, request: Requests) -> np.ndarray:
    rows = candidates(index.catalogue, request)
    return rows[reach(index.catalogue, request, rows).mask[0]]


def private_mb(process: psutil.Process) -> float:
    """Resident memory that is not a mapped file, and so is not shared with other workers."""
    memory = process.memory_info()
    return float(memory.rss - memory.shared) / 2**20


def show(what: str, figure: float, against: float | None = None) -> None:
    ratio = f"{figure / against:.2f}x" if against else ""
    print(f"| {what} | {figure:,.3f} | {ratio} |", flush=True)


def measure(path: Path, home: Path, seconds: float) -> None:
    os.environ["TWOTOWER_HOME"] = str(home)
    spec = Spec.load(path)
    market, settings = read_market(spec), Settings.from_environment(spec)
    with ExitStack() as stack:
        milvus = stack.enter_context(Milvus.connect(settings))
        index, visits = deploy(market, settings), visits_of(market)
        catalogue, requests = index.catalogue, as_requests(visits.head(100), index)
        near = [rows_in_reach(index, each) for each in requests[:50]]
        in_reach, wirings = np.mean([len(rows) for rows in near]), []
        if len(catalogue) <= MOST_ITEMS_UNPARTITIONED:
            usual_wiring.load_unpartitioned(milvus.client, index)
            wirings.append("unpartitioned")
        if in_reach <= MANY_ITEMS:
            wirings.append("partitioned")
        if not seconds:
            return

        feeds = [orjson.dumps(visit | {"k": K}) for visit in visits.to_dicts()]
        ids = catalogue.ids.sample(COMPARED_FEEDS, with_replacement=True, seed=1)
        likes = [orjson.dumps({"item_id": item, "k": K}) for item in ids]
        serve = "twotower", "serve", path, "--search"
        through, memory = (
            stack.enter_context(started(*serve, search, "--port"))
            for search in ("milvus", "memory")
        )
        usual = stack.enter_context(started("benchmarks.usual_wiring", path))
        calls = {"milvus": (through, FEED, feeds), "memory": (memory, FEED, feeds)}
        calls |= {name: (usual, f"/{name}", feeds) for name in wirings}
        calls |= {"similar": (through, SIMILAR, likes), "exact similar": (memory, SIMILAR, likes)}
        timers = {
            name: partial(latencies_ms, *call, seconds / ROUNDS) for name, call in calls.items()
        }
        if "partitioned" in wirings:
            timers["bare"] = bare_search(milvus, index, requests)
        p50, lists = medians_ms(timers), index.lists()

        print(f"\n{path}: {len(catalogue):,} items, {in_reach:,.0f} in reach, k={K}, ", end="")
        print(f"{len(lists)} lists, effort {lists.effort}\n")
        print("| Figure | Value | Against ours |\n| --- | --- | --- |")
        show("p50 through Milvus, ms", p50["milvus"])
        show("from memory", p50["memory"], p50["milvus"])
        for name in wirings:
            show(f"usual wiring, {name}", p50[name], p50["milvus"])
        if "bare" in p50:
            show("a bare partitioned search", p50["bare"], p50["milvus"])
        compared = feeds[:COMPARED_FEEDS]
        only_new = [orjson.dumps(orjson.loads(body) | {"only_new": True}) for body in compared]
        show("Share of feeds that ask Milvus", share_asking_milvus(spec, index, compared))
        show("Share of the exact feed", overlap(through, FEED, memory, FEED, compared))
        show("with only_new", overlap(through, FEED, memory, FEED, only_new))
        for name in wirings[-1:]:
            show("the usual wiring's", overlap(usual, f"/{name}", memory, FEED, compared[:50]))
        show("p50 of similar items, ms", p50["similar"])
        show("exactly", p50["exact similar"], p50["similar"])
        show("Share of the exact ones", overlap(through, SIMILAR, memory, SIMILAR, likes))

        names = ["milvus", "memory", *wirings[-1:]]
        rates = {name: peak_rate(*calls[name], seconds, CLIENTS) for name in names}
        for name, rate in rates.items():
            show(f"Requests a second from {CLIENTS} clients: {name}", rate, rates["milvus"])
        paced = latencies_ms(memory, FEED, feeds, seconds, rates["memory"] / 2)
        show("p99 from memory at half its rate, ms", np.percentile(paced, 99))
        show("Private MB of a worker through Milvus", private_mb(through.process))
        whole, own, floor = batch_us(spec, index, visits, near)
        show("Batch from the store to ids, CPU µs a request", whole)
        show("numpy's top k over the request's candidates", own, whole)
        show("numpy's top k over one shared matrix", floor, whole)


def main(args: argparse.Namespace, folder: Path) -> None:
    if args.spec:
        measure(args.spec, folder / args.spec.parent.name, args.seconds)
    for name in [] if args.spec else args.markets:
        own = folder / f"{name}-{args.items}-{args.events}"
        measure(write_market(name, own, args.items, args.events), own / "home", args.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    about = "; ".join(f"{name}: {what}" for name, what in MARKETS.items())
    parser.add_argument("--markets", nargs="+", choices=MARKETS, default=[*MARKETS], help=about)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--events", type=int, default=200_000)
    parser.add_argument("--spec", type=Path, help="measure this in place of the markets")
    parser.add_argument("--seconds", type=float, default=4, help="for each figure; 0 only builds")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep and reuse the homes")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    threadpool_limits(1)
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments, arguments.keep or Path(scratch))
