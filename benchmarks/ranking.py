"""The CPU cost of `rank` per request, beside numpy's bare top k over the same candidates.

numpy is handed each request's rows in reach, and does a gather, a product, an `argpartition` and a
sort. Its floor pretends that 256 requests share one ready matrix of that many rows. `rank` also
finds the candidates, checks reach for every pair, and adds the distance and repeat terms.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import ITEMS, conform
from twotower_core.data.request_batch import Requests
from twotower_core.model.score import DISTANCE_SCALES_KM, ItemVectors, Queries
from twotower_core.ranking import rank

WIDTH = 80
OWN_ITEMS = 30
BATCH = 256
KM_PER_DEGREE = 111.2


@dataclass(frozen=True)
class Case:
    name: str
    items: int
    towns: int  # None of them is in reach of another; 0 for no locations.
    town_km: float  # The side of a square town. Every radius is 10 km.
    share_of_requests: float = 1


CASES = [
    Case("100k items, 2,000 a town", 100_000, 50, 7),
    Case("100k items, 2,000 in reach in wide towns", 100_000, 10, 37),
    Case("1M items, 2,000 a town", 1_000_000, 500, 7),
    Case("92k items, no locations", 92_000, 0, 0, 0.05),
    Case("100k items in one spot", 100_000, 1, 0.1, 0.05),
]


def places(case: Case, count: int, rng: np.random.Generator) -> np.ndarray:
    if not case.towns:
        return np.full((2, count), np.nan)
    town = rng.integers(case.towns, size=count)
    return np.stack([town % 10, town // 10]) + rng.random((2, count)) * case.town_km / KM_PER_DEGREE


def cpu_micros(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return 1e6 * min(times)


def bare_top_k(queries: np.ndarray, items: np.ndarray, k: int) -> np.ndarray:
    scores = queries @ items.T
    best = np.argpartition(scores, -k, axis=1)[:, -k:]
    return np.take_along_axis(best, np.argsort(-np.take_along_axis(scores, best, 1)), 1)


def measure(case: Case, count: int, k: int) -> None:
    rng = np.random.default_rng(0)
    lat, lon = places(case, case.items, rng)
    table = {"id": np.arange(case.items), "lat": lat, "lon": lon, "radius_km": 10}
    catalogue = Catalogue.of(conform(pl.DataFrame(table, nan_to_null=True), ITEMS, {}), "UTC")
    vectors = rng.standard_normal((case.items, WIDTH), np.float32)
    items = ItemVectors(vectors, WIDTH, np.empty((case.items, 0)))
    unlimited = np.full(count, np.inf), np.full(count, -1), {}
    requests = Requests(np.zeros(count, int), *places(case, count, rng), *unlimited)
    queries = Queries(
        rng.standard_normal((count, WIDTH), np.float32),
        -rng.random((count, len(DISTANCE_SCALES_KM)), np.float32),
        np.arange(count + 1) * OWN_ITEMS,
        np.sort(rng.integers(case.items, size=(count, OWN_ITEMS))).ravel(),
        rng.random(count * OWN_ITEMS, np.float32),
    )
    singles = [(requests.take(at), queries.take(at)) for at in np.arange(min(count, 100))[:, None]]
    in_reach = [np.sort(rank(catalogue, items, *one, case.items).rows) for one in singles]
    near = int(np.mean([len(rows) for rows in in_reach]))

    def ours_singly() -> None:
        for one in singles:
            rank(catalogue, items, *one, k)

    def numpy_singly() -> None:
        for (_, query), rows in zip(singles, in_reach, strict=True):
            bare_top_k(query.vectors, vectors if near == case.items else vectors.take(rows, 0), k)

    def numpy_floor() -> None:
        for batch in np.split(queries.vectors, range(BATCH, count, BATCH)):
            bare_top_k(batch, vectors[:near], k)

    batched = cpu_micros(lambda: rank(catalogue, items, requests, queries, k)) / count
    single, bare = (cpu_micros(work) / len(singles) for work in (ours_singly, numpy_singly))
    floor = cpu_micros(numpy_floor) / count
    print(
        f"| {case.name} | {near:,} | {bare:,.0f} | {floor:,.1f} | {single:,.0f} "
        f"({single / bare:.1f}x) | {batched:,.0f} ({batched / bare:.2f}x, {batched / floor:.1f}x) |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    parser.add_argument("-k", type=int, default=100)
    args = parser.parse_args()
    print(
        "| Catalogue | In reach | numpy, µs | Its floor, µs | `rank`, one request (to numpy) "
        "| `rank`, in a batch (to numpy, to the floor) |"
    )
    print("| --- | --- | --- | --- | --- | --- |")
    for case in CASES:
        measure(case, max(int(args.requests * case.share_of_requests), 1), args.k)
