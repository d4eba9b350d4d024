"""Recall on real data: twotower over HTTP, and its peers on the same sessions.

DATA has a folder for each task, with spec.yaml, items.parquet, events.parquet and future.parquet.
The methods named are run; the tables show every result in the results folder, earlier ones too.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from benchmarks.peers.__main__ import PEERS
from benchmarks.replay import run_ours
from twotower_training.evaluation.bootstrap import paired_interval
from twotower_training.evaluation.results import CONFIDENCE, OURS

METHODS = [*PEERS, OURS]
MEASURES = ["recall@10", "recall@100", "new@100", "only new@100"]
NEED_OWN_ENVIRONMENT = {"als", "sasrec"}
ONE_THREAD = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
# Otherwise glibc returns SASRec's logits to the kernel at every step, which doubles its CPU time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**32)}


def run(args: argparse.Namespace, task: Path, method: str, seed: int) -> None:
    print(f"Running {method} on {task.name} with seed {seed}", file=sys.stderr)
    out = args.results / f"{task.name}-{method}-{args.requests}-{seed}.json"
    if method == OURS:
        located = "lat" in pl.read_parquet_schema(task / "items.parquet")
        only_new = args.only_new == "all" or not located
        run_ours(task, out, seed=seed, requests=args.requests, only_new=only_new)
    else:
        python = args.peers_python or sys.executable
        options = [f"--seed={seed}", f"--requests={args.requests}"]
        command = [python, "-m", "benchmarks.peers", method, task, out, *options]
        environment = os.environ | ONE_THREAD | KEEP_MEMORY
        subprocess.run(command, env=environment, stdout=sys.stderr, check=True)


def report(args: argparse.Namespace, task: Path) -> None:
    results = {
        method: [json.loads(path.read_text()) for path in paths]
        for method in METHODS
        if (paths := sorted(args.results.glob(f"{task.name}-{method}-{args.requests}-*.json")))
    }
    outcomes = {method: _mean_over_seeds(runs) for method, runs in results.items()}
    cpu = {
        method: np.mean([run["cpu_seconds"] for run in runs]) for method, runs in results.items()
    }

    print(f"\n### {task.name}\n")
    _print_row("Method", "Seeds", *MEASURES, "Training, CPU s", "Notes")
    _print_row(*["---"] * (len(MEASURES) + 4))
    for method, frame in outcomes.items():
        means = (f"{frame[name].mean():.3f}" if name in frame else "" for name in MEASURES)
        settings = "; ".join(f"{k}: {v}" for k, v in results[method][0]["settings"].items())
        _print_row(method, len(results[method]), *means, f"{cpu[method]:.1f}", settings)
    if OURS in outcomes:
        for peer in (method for method in outcomes if method != OURS):
            leads = (_lead(outcomes[OURS], outcomes[peer], name) for name in MEASURES)
            ratio = f"1/{cpu[peer] / cpu[OURS]:.1f} of it" if cpu[peer] > cpu[OURS] else ""
            _print_row(f"lead over {peer}", "", *leads, ratio, "")


def _mean_over_seeds(runs: list[dict]) -> pl.DataFrame:
    frames = [pl.DataFrame(run["outcomes"]).with_row_index() for run in runs]
    return pl.concat(frames, how="diagonal").group_by("index", "user").mean().sort("index")


def _lead(ours: pl.DataFrame, theirs: pl.DataFrame, measure: str) -> str:
    if measure not in ours:
        return ""
    pairs = ours.select("user", a=measure, b=theirs[measure]).drop_nulls()
    lead = paired_interval(*pairs, CONFIDENCE)
    return f"{lead.mean:+.3f} ±{(lead.high - lead.low) / 2:.3f}"


def _print_row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--tasks", nargs="+", help="default: all in DATA")
    parser.add_argument("--methods", nargs="*", choices=METHODS, help="default: all that can run")
    parser.add_argument("--seeds", type=int, default=1, help="how many to run each method with")
    parser.add_argument("--requests", type=int, default=3000)
    parser.add_argument(
        "--only-new",
        choices=["unlocated", "all"],
        default="unlocated",
        help="on which tasks twotower is also asked for a feed of unseen items only",
    )
    parser.add_argument("--peers-python", help="the interpreter that has peers/requirements.txt")
    parser.add_argument(
        "--results", type=Path, default=Path(tempfile.gettempdir(), "twotower-recall")
    )
    args = parser.parse_args()

    runnable = [name for name in METHODS if args.peers_python or name not in NEED_OWN_ENVIRONMENT]
    methods = runnable if args.methods is None else args.methods
    if lacking := set(methods) - set(runnable):
        parser.error(f"{' and '.join(sorted(lacking))} can run only with --peers-python")
    found = {spec.parent.name: spec.parent for spec in sorted(args.data.glob("*/spec.yaml"))}
    if not found or set(args.tasks or ()) - set(found):
        parser.error(f"the tasks in {args.data} are: {', '.join(found) or 'none'}")
    args.results.mkdir(parents=True, exist_ok=True)
    for name in args.tasks or found:
        for method in methods:
            for seed in range(args.seeds):
                run(args, found[name], method, seed)
        report(args, found[name])
