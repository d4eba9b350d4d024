"""The pipeline on simulated markets of growing size, beside a floor for its first two steps.

`hourly` is a first `twotower materialize`, and a second that finds one more file with the newest
5,000 events. `whole` is `twotower run` in a new home, and then such an hour. Memory is the peak sum
of proportional set sizes, over the command and all processes under it.

`lifted` prepares every session, with no `training.sessions`, and times 2,000 steps from the
middle of a pass, with the fetching of their blocks.

The floor is the least that bounded memory allows: DuckDB writes the events to Parquet by a hash of
the user, and polars sorts each bucket, drops repeats and builds its histories. It checks nothing,
and stores no feature.
"""

import argparse
import json
import os
import resource
import shutil
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import psutil
import yaml

EVENTS_A_USER, EVENTS_AN_ITEM, MOST_ITEMS = 10, 100, 100_000
NEW_EVENTS, EVENTS_A_BUCKET = 5000, 1_250_000
PARTS, STEPS_TIMED = ("hourly", "whole", "lifted"), 2000
TIME, KEY = "created_at", ["customer_id", "created_at", "store_id", "action"]


@dataclass(frozen=True)
class Measured:
    seconds: float
    cpu_seconds: float
    gigabytes: float
    record: dict[str, Any]


def write_market(events: int, folder: Path) -> Path:
    from twotower.simulator import simulate

    users, items = events // EVENTS_A_USER, min(events // EVENTS_AN_ITEM, MOST_ITEMS)
    return simulate(events, users, items, cities=12, days=90).write(folder)


def hold_back_the_newest(spec: Path) -> Path:
    """Leave the events in a folder, and give a file beside it to which their newest have moved."""
    import polars as pl

    content, log, held = (
        yaml.safe_load(spec.read_text()),
        spec.with_name("events"),
        spec.with_name("new.parquet"),
    )
    if not log.exists():
        log.mkdir()
        spec.with_name(content["events"]["path"]).rename(log / "part.parquet")
        spec.write_text(
            yaml.safe_dump(content | {"events": content["events"] | {"path": log.name}})
        )
    files = sorted(log.iterdir())
    newest = pl.concat(pl.read_parquet(file).top_k(NEW_EVENTS, by=TIME) for file in files)
    is_new = pl.col(TIME) >= newest[TIME].top_k(NEW_EVENTS).min()
    newest.filter(is_new).write_parquet(held)
    for file in files:
        pl.read_parquet(file).filter(~is_new).write_parquet(file)
    return held


def floor(log: Path, events: int) -> float:
    """Its CPU seconds, imports included."""
    started = time.process_time()
    import duckdb
    import polars as pl

    with tempfile.TemporaryDirectory() as folder:
        database = duckdb.connect(config={"threads": 1, "memory_limit": "1.5GB"})
        buckets = -(-events // EVENTS_A_BUCKET)
        rows = f"select *, hash({KEY[0]}) % {buckets} as bucket from '{log}/*.parquet'"
        database.execute(f"copy ({rows}) to '{folder}/out' (format parquet, partition_by bucket)")
        database.close()
        for bucket in Path(folder, "out").iterdir():
            own = pl.read_parquet(bucket).sort(KEY).unique(KEY, maintain_order=True)
            own.group_by(KEY[0]).agg(*KEY[1:], "lat", "lon")
    return time.process_time() - started


def lifted(spec_path: Path) -> dict[str, float]:
    from twotower_core.runtime.threads import one_thread
    from twotower_core.spec import Spec
    from twotower_core.spec.learning import Training
    from twotower_features.export import trial_export
    from twotower_training.evaluation.splitting import default_split
    from twotower_training.examples.dataset import Examples
    from twotower_training.examples.preparation import prepare
    from twotower_training.trainer import Trainer

    spec = Spec.load(spec_path).model_copy(update={"training": Training(sessions=sys.maxsize)})
    folder = spec_path.with_name("examples")
    with trial_export(spec) as export:
        prepare(export.market, default_split(export.market), folder)
    del export
    with one_thread():
        trainer = Trainer(Examples.load(folder))
        timeline = trainer.examples.timeline
        plans = trainer.plan(range(timeline.split))
        timed, started = plans[len(plans) // 2 :][:STEPS_TIMED], time.process_time()
        trainer.train(timed, [1] * len(timed), int(timeline.times[timeline.split]))
    return {
        "lifted: sessions": sum(sum(block.sessions) for block in trainer.examples.blocks),
        "lifted: sessions a CPU second": trainer.sessions_seen / (time.process_time() - started),
        "lifted: peak memory, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def memory_under(process: psutil.Process) -> int:
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def measure(home: Path, *arguments: object) -> Measured:
    def cpu_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    command = [sys.executable, "-m", "twotower", *map(str, arguments), "--json"]
    started, cpu_started, peak = time.perf_counter(), cpu_seconds(), 0
    with tempfile.TemporaryFile("w+") as record:
        run = psutil.Popen(command, stdout=record, env=os.environ | {"TWOTOWER_HOME": str(home)})
        while run.poll() is None:
            peak = max(peak, memory_under(run))
            with suppress(psutil.TimeoutExpired):
                run.wait(0.5)
        seconds = time.perf_counter() - started
        record.seek(0)
        return Measured(seconds, cpu_seconds() - cpu_started, peak / 1e9, json.load(record))


def elsewhere(function, *arguments):
    """A call in a process of its own, which gives its memory back."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def figures(events: int, options: argparse.Namespace) -> dict[str, float]:
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        spec, home = elsewhere(write_market, events, Path(folder)), Path(folder, "home")
        newest, log = elsewhere(hold_back_the_newest, spec), spec.with_name("events")

        def an_hour_later() -> Measured:
            added = newest.rename(log / newest.name)
            hour = measure(home, "materialize", spec)
            added.rename(newest)
            return hour

        if "hourly" in options.parts:
            least, first = elsewhere(floor, log, events), measure(home, "materialize", spec)
            hour = an_hour_later()
            found |= {
                "the floor, CPU s": least,
                "a first materialize, CPU s": first.cpu_seconds,
                "the same over the floor": first.cpu_seconds / least,
                "its peak memory, GB": first.gigabytes,
                "an hour, CPU s": hour.cpu_seconds,
                "the same over the first": hour.cpu_seconds / first.cpu_seconds,
                "the hour's peak memory, GB": hour.gigabytes,
            }
            shutil.rmtree(home)
        if "whole" in options.parts:
            run = measure(home, "run", spec, *["--local"] * options.local)
            steps, training = run.record["seconds"], run.record["training"]
            found |= {f"{step}, s": seconds for step, seconds in steps.items()}
            found |= {
                "the whole command, s": run.seconds,
                "the same less `train`, s": run.seconds - steps["train"],
                "peak memory, GB": run.gigabytes,
                "sessions learned from": training["examples"],
                "sessions a CPU second": training["examples"] / training["cpu_seconds"],
                "the home, GB": sum(
                    each.stat().st_size for each in home.rglob("*") if each.is_file()
                )
                / 1e9,
            }
            hour = an_hour_later()
            found |= {"an hour after it, s": hour.seconds, "the same, CPU s": hour.cpu_seconds}
        if "lifted" in options.parts:
            found |= elsewhere(lifted, spec)
    print(f"{events:,} events: {found}", file=sys.stderr)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["hourly"])
    parser.add_argument("--local", action="store_true", help="train without Ray")
    options = parser.parse_args()
    runs = [figures(events, options) for events in options.events]

    print("| |", " | ".join(f"{events:,} events" for events in options.events), "| growth |")
    print("| ---" * (len(runs) + 2), "|")
    for name in runs[0]:
        cells = " | ".join(f"{run[name]:,.2f}" for run in runs)
        print(f"| {name} | {cells} | {runs[-1][name] / runs[0][name]:.2f}x |")


if __name__ == "__main__":
    main()
