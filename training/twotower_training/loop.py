"""The training loop. It knows nothing of Ray, and joins a process group if there is one.

A pass goes through the log in order of time, so the model is always predicting sessions later
than those it has just learned from, as it will when served. Unless the spec counts them, passes
repeat while they improve the last period before the split. The best then goes on through that
period, which gives the scored model, and through the rest of the log, which gives the final one.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from twotower_core.data.clock import to_micros
from twotower_core.data.market import ShardedMarket
from twotower_core.release import Release
from twotower_core.release_manifest import Ablation
from twotower_core.runtime.files import remove, write_text
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.storage import Storage
from twotower_core.runtime.threads import one_thread
from twotower_training import distributed
from twotower_training.device import local_device
from twotower_training.examples.dataset import Examples
from twotower_training.examples.preparation import prepare
from twotower_training.record import CurvePoint, TrainingRecord
from twotower_training.trainer import Trainer

MOST_PASSES = 10
MOST_BATCHES = 4000  # No pass but the first may end later than this.
WORTHWHILE = 0.01  # The share of the loss that a pass must remove to earn another.
DROPOUT = 0.3  # From the second pass on: in the first, there is nothing to learn by heart.
CHECK_STEPS = 32
LEG_STEPS = 1500  # A pass has at least two legs. Each ends with a check and a checkpoint.
RATES = (1.0, 0.6, 0.05)  # At the start of a pass, at its end, and at the newest session.

_CHECKPOINT = "state.safetensors"


@dataclass(frozen=True)
class TrainedModel:
    scored: Release  # It saw only events before the split.
    final: Release  # The same, having also learned from the rest.
    record: TrainingRecord

    @classmethod
    def load(cls, out: Path) -> Self:
        record = TrainingRecord.model_validate_json((out / "training.json").read_bytes())
        return cls(Release.load(out / "scored"), Release.load(out / "final"), record)


def fit(
    market: ShardedMarket,
    split: int,
    *,
    warm_start: Release | None = None,
    ablation: Ablation = Ablation(),  # noqa: B008
    progress: Progress = unwatched,
) -> TrainedModel:
    """`prepare` and `train` in one call, for a market whose shards are worked on here."""
    with TemporaryDirectory(prefix="twotower-") as scratch:
        folder, out = Path(scratch, "examples"), Path(scratch, "out")
        prepare(market, split, folder, warm_start=warm_start, ablation=ablation)
        train(folder, out, progress=progress)
        return TrainedModel.load(out)


def train(
    folder: Path,
    out: Path,
    *,
    parts: Storage | None = None,
    device: str | None = None,
    progress: Progress = unwatched,
    resume_from: Path | None = None,
    on_checkpoint: Callable[[Path], None] | None = None,
) -> None:
    """Train on a prepared folder. The first worker writes what `TrainedModel.load` reads to `out`.

    `parts` is as it was for `prepare`, and there are as many workers as the spec has, or one.
    Now and then every worker calls `on_checkpoint` with a folder that lasts for that call. A copy
    of it, passed as `resume_from`, leads to the same result as an unbroken run.
    """
    began = time.process_time()
    with one_thread(), torch.random.fork_rng([]):
        trainer = Trainer(Examples.load(folder, parts), device or local_device(folder, 1))
        times, split = trainer.examples.timeline.times, int(trainer.examples.timeline.split)
        cut = max(split - 1, 1)
        curve = _passes(trainer, cut, split, progress, resume_from, on_checkpoint)
        progress(1, 1, "learning from the newest sessions")
        scored = _catch_up(trainer, range(cut, split), int(times[split]))
        final = _catch_up(trainer, range(split, len(times) - 1), int(times[-1]))

    seconds = distributed.total(torch.tensor(time.process_time() - began, device=trainer.device))
    record = TrainingRecord(
        curve=curve,
        cpu_seconds=float(seconds),
        examples=trainer.sessions_seen,
        device=trainer.device.type,
    )
    if distributed.rank() == 0:
        for name, release in (("scored", scored), ("final", final)):
            remove(out / name)
            release.save(out / name)
        write_text(out / "training.json", record.model_dump_json())


def _passes(
    trainer: Trainer,
    cut: int,
    split: int,
    progress: Progress,
    resume_from: Path | None,
    on_checkpoint: Callable[[Path], None] | None,
) -> list[CurvePoint]:
    """Learn from the periods before `cut`, pass after pass, and end at the best pass."""
    times, fixed = trainer.examples.timeline.times, trainer.examples.settings.passes
    periods = range(min(_first_period(trainer.examples), cut - 1), cut)
    check = trainer.plan(range(split - 1, split))[:CHECK_STEPS]
    steps = len(trainer.plan(periods))
    legs = np.array_split(np.arange(steps), min(2 + steps // LEG_STEPS, steps))
    passes = fixed or np.clip(MOST_BATCHES // (steps * distributed.count()), 1, MOST_PASSES)
    rates = np.linspace(*RATES[:2], steps)

    curve, best = _resume(trainer, resume_from) if resume_from else ([], trainer.state())
    for number in range(max(len(curve) - 1, 0) // len(legs), passes):
        plans, dropout = trainer.plan(periods, number), DROPOUT if number else 0
        for leg in legs[len(curve) - number * len(legs) :]:
            loss = trainer.train([plans[at] for at in leg], rates[leg], int(times[cut]), dropout)
            validation = trainer.validate(check, int(times[split]))
            curve.append(CurvePoint(trainer.sessions_seen, loss, validation))
            expected = (fixed or min(max(number + 1, 2), passes)) * len(legs) + 1
            progress(len(curve), expected, f"pass {number + 1}, validation loss {validation:.3f}")
            if on_checkpoint:
                _checkpoint(trainer, curve, best, on_checkpoint)
        *earlier, now = (point.validation for point in curve[len(legs) - 1 :: len(legs)])
        lowest = min(earlier, default=np.inf)
        if distributed.agreed(now <= lowest, trainer.device):
            best = trainer.state()
        if not fixed and distributed.agreed(now >= lowest * (1 - WORTHWHILE), trainer.device):
            break
    trainer.restore(best)
    return curve


def _first_period(examples: Examples) -> int:
    """The first that a warm start does not already know."""
    learned = to_micros(examples.start.trained_through)
    return max(int(examples.timeline.times.searchsorted(learned, side="right")) - 1, 0)


def _catch_up(trainer: Trainer, periods: range, until: int) -> Release:
    plans = trainer.plan(periods)
    trainer.train(plans, np.linspace(*RATES[1:], len(plans)), until)
    return trainer.release(until)


def _checkpoint(
    trainer: Trainer, curve: list[CurvePoint], best: dict[str, Tensor], keep: Callable[[Path], None]
) -> None:
    state = trainer.state() | {f"best.{name}": tensor for name, tensor in best.items()}
    state["curve"] = torch.tensor(curve, dtype=torch.float64)
    with TemporaryDirectory(prefix="twotower-") as scratch:
        save_file(state, Path(scratch, _CHECKPOINT))
        keep(Path(scratch))


def _resume(trainer: Trainer, checkpoint: Path) -> tuple[list[CurvePoint], dict[str, Tensor]]:
    state = load_file(checkpoint / _CHECKPOINT)
    curve = [CurvePoint(int(seen), *losses) for seen, *losses in state["curve"].tolist()]
    trainer.restore(state)
    trainer.sessions_seen = curve[-1].examples
    return curve, {name: state[f"best.{name}"] for name in trainer.optimizer.state()}
