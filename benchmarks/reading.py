"""Reading a clean export of simulated events, against a bare polars read of the same columns.

A third reader has polars also parse the times and sort by user and time, as twotower does.
Each read has a new process, and the best of a few counts. Imports are not timed.
"""

import argparse
import resource
import sqlite3
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import polars as pl

from benchmarks.pipeline import write_market
from twotower_core.spec import Spec
from twotower_core.spec.tables import Events
from twotower_features.export import trial_export
from twotower_features.ingest.tables.columns import named

FORMATS = ("parquet", "csv", "jsonl", "delta", "sqlite")
_QUERY = "select * from events"


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    cpu_seconds: float
    gigabytes: float


def export(spec_path: Path, form: str) -> None:
    """Write the simulated events as one table, in order of time."""
    path, simulated = spec_path.with_name(f"export.{form}"), Spec.load(spec_path).events
    events = pl.read_parquet(spec_path.with_name(simulated.path)).sort(simulated.time)
    if form == "parquet":
        events.write_parquet(path)
    elif form == "csv":
        events.write_csv(path)
    elif form == "jsonl":
        events.write_ndjson(path)
    elif form == "delta":
        events.write_delta(path)
    elif form == "sqlite":
        with closing(sqlite3.connect(path)) as database:
            events.to_pandas().to_sql("events", database, index=False, chunksize=100_000)


def bare_read(path: Path, form: str, columns: list[str]) -> pl.DataFrame:
    """The columns as polars types them by default, so times in text stay text."""
    if form == "sqlite":
        with closing(sqlite3.connect(path)) as database:
            query = _QUERY.replace("*", ", ".join(columns))
            return pl.read_database(query, database, infer_schema_length=None)
    scans: dict[str, Any] = {
        "parquet": pl.scan_parquet,
        "csv": pl.scan_csv,
        "jsonl": pl.scan_ndjson,
        "delta": pl.scan_delta,
    }
    frame: pl.LazyFrame = scans[form](path)
    return frame.select(columns).collect()


def cost(spec_path: Path, form: str, reader: str, *, is_narrow: bool) -> Cost:
    spec = Spec.load(spec_path)
    keys = spec.events.model_dump(include={"user", "item", "time"} if is_narrow else None)
    events = Events(**keys | {"path": f"export.{form}", "sql": _QUERY * (form == "sqlite") or None})
    spec = spec.model_copy(update={"events": events, "items": None, "users": None})
    parts = ("user", "item", "time", "location", "session", "value", "kind", "query", "features")
    started, cpu_started = time.perf_counter(), time.process_time()
    if reader == "twotower":
        with trial_export(spec):
            pass
    else:
        rows = bare_read(spec.folder / events.path, form, list(named("events", events, *parts)))
        if reader == "sorted":
            is_text = rows.schema[events.time] == pl.String
            times = (
                rows[events.time].str.to_datetime(time_zone="UTC") if is_text else rows[events.time]
            )
            rows.with_columns(times).sort(events.user, events.time)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return Cost(time.perf_counter() - started, time.process_time() - cpu_started, peak)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=10_000_000)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS[:2])
    parser.add_argument("--narrow", action="store_true", help="only the user, item and time")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    print(
        "| Format | polars | twotower | Ratio | In CPU time | polars, timed and sorted | Memory |"
    )
    print("| --- " * 7 + "|")
    processes = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as folder, processes:
        spec = processes.submit(write_market, options.events, Path(folder)).result()
        for form in options.formats:
            processes.submit(export, spec, form).result()
            costs = [
                processes.submit(cost, spec, form, each, is_narrow=options.narrow).result()
                for each in ("bare", "twotower", "sorted") * options.repeats
            ]
            bare, ours, ordered = (min(costs[at::3]) for at in range(3))
            ratios = ours.seconds / bare.seconds, ours.cpu_seconds / bare.cpu_seconds
            cells = [form, f"{bare.seconds:.2f} s", f"{ours.seconds:.2f} s"]
            cells += [
                *(f"{ratio:.1f}x" for ratio in ratios),
                f"{ordered.seconds:.2f} s",
                f"{ours.gigabytes:.1f} GB",
            ]
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
