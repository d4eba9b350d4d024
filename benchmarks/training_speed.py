"""Training speed on one thread, beside the same model and batches in plain PyTorch.

Plain PyTorch keeps the table as an ordinary parameter under dense Adam, uses `embedding_bag` as it
comes, and pools whole histories. Each runs in a process of its own, for its peak memory.
With `--devices`, it times the whole training on each instead, and scores the models on the CPU.
"""

import argparse
import resource
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import torch
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.in_memory import read_market
from twotower_core.model import layers
from twotower_core.spec import Spec
from twotower_training.batches import BatchPlan, build
from twotower_training.evaluation.scoring import outcomes_of
from twotower_training.evaluation.splitting import default_split
from twotower_training.examples.dataset import Examples
from twotower_training.examples.preparation import prepare
from twotower_training.loop import TrainedModel, train
from twotower_training.loss import forward, softmax_loss
from twotower_training.record import TrainingRecord
from twotower_training.trainer import Trainer

Steps = Callable[[list[BatchPlan]], object]


@contextmanager
def ours(trainer: Trainer, until: int) -> Iterator[Steps]:
    yield lambda draws: trainer.train(draws, np.ones(len(draws)), until)


@contextmanager
def plain(trainer: Trainer, until: int, dropout: float | None = None) -> Iterator[Steps]:
    towers, examples, random = trainer.towers.train(), trainer.examples, np.random.default_rng(0)
    weights = [*towers.parameters(), towers.table.requires_grad_()]
    adam = torch.optim.Adam(weights, examples.settings.learning_rate)

    def bags(table, rows, offsets, weights):
        return F.embedding_bag(rows, table, offsets[:-1], mode="sum", per_sample_weights=weights)

    def steps(draws: list[BatchPlan]) -> None:
        for draw in draws:
            batch = build(examples, draw, until, random, dropout)
            adam.zero_grad()
            softmax_loss(forward(towers, examples, batch).scores, batch).backward()
            adam.step()

    with patch.object(layers._SumBags, "apply", bags):
        yield steps


def plain_sampled(trainer: Trainer, until: int):
    return plain(trainer, until, dropout=0)


METHODS = {
    "twotower": ours,
    "Plain PyTorch, dense Adam": plain,
    "The same with our sampling of histories": plain_sampled,
}


def measure(method: str, folder: Path, count: int) -> tuple[float, float, float]:
    """Sessions a CPU second, matrix-product operations a CPU second, and peak gigabytes."""
    torch.set_num_threads(1)
    trainer = Trainer(Examples.load(folder))
    timeline = trainer.examples.timeline
    plan = trainer.plan(range(timeline.split))
    draws = plan[:: max(len(plan) // count, 1)]
    with METHODS[method](trainer, int(timeline.times[timeline.split])) as steps:
        steps(draws[-3:])
        started = time.process_time()
        steps(draws)
        seconds = time.process_time() - started
        gigabytes = peak_gigabytes()
        with FlopCounterMode(display=False) as counter:
            steps(draws[::5])
    operations = counter.get_total_flops() * len(draws) / len(draws[::5])
    return sum(len(draw.rows) for draw in draws) / seconds, operations / seconds, gigabytes


def whole_training(folder: Path, device: str) -> tuple[TrainingRecord, float, float]:
    """The record, the seconds on the clock, and peak gigabytes."""
    started = time.perf_counter()
    train(folder, folder.with_name(device), device=device)
    seconds = time.perf_counter() - started
    return TrainedModel.load(folder.with_name(device)).record, seconds, peak_gigabytes()


def prepare_task(spec_path: Path, folder: Path) -> None:
    market = read_market(Spec.load(spec_path))
    prepare(market, default_split(market), folder)


def matmul_peak() -> float:
    torch.set_num_threads(1)
    matrix, times = torch.randn(1024, 1024), []
    for _ in range(20):
        started = time.process_time()
        matrix @ matrix
        times.append(time.process_time() - started)
    return 2 * 1024**3 / min(times)


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def compare_methods(fresh: Executor, folder: Path, steps: int) -> None:
    figures = {name: fresh.submit(measure, name, folder, steps).result() for name in METHODS}
    peak = matmul_peak()
    print("| Method | Sessions a second | twotower's speed-up | Share of matmul peak | Peak GB |")
    print("| --- | --- | --- | --- | --- |")
    for name, (rate, operations, gigabytes) in figures.items():
        ratio, share = figures["twotower"][0] / rate, operations / peak
        print(f"| {name} | {rate:,.0f} | {ratio:.1f}x | {share:.0%} | {gigabytes:.2f} |")
    print(f"\nMatrix-multiply peak of one thread: {peak / 1e9:.0f} GFLOP/s.", flush=True)


def compare_devices(fresh: Executor, folder: Path, spec_path: Path, devices: list[str]) -> None:
    market = read_market(Spec.load(spec_path))
    print("| Device | Sessions | Seconds | A second | Validation loss | Recall@10 / @100 |")
    print("| --- | --- | --- | --- | --- | --- |")
    for device in devices:
        record, seconds, _ = fresh.submit(whole_training, folder, device).result()
        release = TrainedModel.load(folder.with_name(device)).scored
        outcomes = outcomes_of(market, default_split(market), release)
        recall = " / ".join(f"{outcomes[f'recall@{k}'].mean():.3f}" for k in (10, 100))
        print(
            f"| {device} | {record.examples:,} | {seconds:.1f} | {record.examples / seconds:,.0f} "
            f"| {record.curve[-1].validation:.4f} | {recall} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("--steps", type=int, default=40)
    only = parser.add_mutually_exclusive_group()
    only.add_argument("--steps-only", action="store_true", help="skip the whole default training")
    only.add_argument("--devices", nargs="+", choices=["cpu", "cuda"])
    args = parser.parse_args()

    fresh = ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1)
    with TemporaryDirectory() as scratch, fresh:
        folder = Path(scratch, "examples")
        fresh.submit(prepare_task, args.spec, folder).result()
        if args.devices:
            compare_devices(fresh, folder, args.spec, args.devices)
            return
        compare_methods(fresh, folder, args.steps)
        if not args.steps_only:
            record, _, gigabytes = fresh.submit(whole_training, folder, "cpu").result()
            print(
                f"Default training: {record.cpu_seconds:.1f} CPU s, {record.examples:,} sessions, "
                f"{gigabytes:.2f} GB."
            )


if __name__ == "__main__":
    main()
