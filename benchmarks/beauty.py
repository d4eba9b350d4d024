"""Amazon Beauty by the published protocol: leave the last item out, and rank all unseen items.

The file has no times, so a user's items are put on consecutive days, ending on a day that all
users share. The model learns from everything before that day, with the default settings.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import polars as pl

from twotower_core.data.clock import DAY
from twotower_core.data.dataset import TIME, Dataset
from twotower_core.data.market import Market
from twotower_core.model.popularity import Popularity
from twotower_core.ragged import owners_of
from twotower_core.ranking import rank
from twotower_core.spec import Spec
from twotower_training.loop import fit

LAST_DAY = 20_000
PUBLISHED = {"SASRec": 0.0605, "S3-Rec": 0.0647, "eSASRec (its own preparation)": 0.0928}


def load(folder: Path, seed: int, attributes: bool) -> Market:
    lines = pl.Series((folder / "Beauty.txt").read_text().splitlines()).str.split(" ")
    events = pl.DataFrame({"user": lines.list.first(), "item": lines.list.slice(1)}).explode("item")
    day = LAST_DAY - pl.int_range(pl.len()).reverse().over("user")
    tags = json.loads((folder / "Beauty_item2attributes.json").read_text())
    items = pl.DataFrame({"id": list(tags), "item.attributes": list(tags.values())})
    content = {
        "name": "beauty",
        "events": {"path": "Beauty.txt", "user": "user", "item": "item", "time": "time"},
        "items": {
            "path": "-",
            "id": "id",
            "features": {"attributes": "tags"} if attributes else {},
        },
        "training": {"seed": seed},
    }
    spec = Spec.parse(content, folder)
    return Market(spec, Dataset.of(spec, events.with_columns(time=(day * DAY).cast(TIME)), items))


def measure(market: Market) -> tuple[float, float, float]:
    """Hit rate and NDCG at 10, and the CPU seconds of training."""
    split, catalogue, started = LAST_DAY * DAY, market.catalogue, time.process_time()
    release = fit(market, split).scored
    seconds = time.process_time() - started

    tests = market.sessions.take(np.flatnonzero(market.sessions.requests.time >= split))
    history = tests.history(market.log, len(market.log.item))
    items = release.embed_items(catalogue, Popularity.of(market, split))
    queries = release.embed_queries(catalogue, items, tests.requests, history)
    seen = history.offsets, history.item
    feeds = rank(catalogue, items, tests.requests, queries, 10, excluded=seen)
    user = owners_of(feeds.offsets)
    hits = np.flatnonzero(feeds.rows == market.log.item[tests.events][user])
    gain = 1 / np.log2(hits - feeds.offsets[user[hits]] + 2)
    return len(hits) / len(tests), gain.sum() / len(tests), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds Beauty.txt and its attributes")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()

    print("| Method | Hit rate@10 | NDCG@10 | CPU s |\n| --- | --- | --- | --- |")
    for name, hit_rate in PUBLISHED.items():
        print(f"| {name}, as published | {hit_rate:.4f} | | |")
    for name, attributes in (("twotower", True), ("twotower, ids only", False)):
        runs = [measure(load(args.folder, seed, attributes)) for seed in range(args.seeds)]
        hit_rate, ndcg, seconds = np.mean(runs, axis=0)
        print(f"| {name} | {hit_rate:.4f} | {ndcg:.4f} | {seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
