"""One worker's copy of the model, and the steps that it takes."""

from copy import deepcopy
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from twotower_core.arrays import Floats
from twotower_core.data.clock import to_datetime
from twotower_core.errors import TwotowerError
from twotower_core.release import Release
from twotower_training import distributed
from twotower_training.batches import BatchPlan, build, planned
from twotower_training.examples.dataset import Examples
from twotower_training.loss import forward, softmax_loss
from twotower_training.optimizer import Optimizer

BATCH_SIZES = (32, 256)
STEPS_WANTED = 900  # In one pass. A small log gets small batches.


class DivergedError(TwotowerError):
    """The loss is no longer a number."""


class Trainer:
    """Takes gradient steps. Each worker has sessions of its own, and all take every step."""

    def __init__(self, examples: Examples, device: str = "cpu") -> None:
        self.examples = examples
        self.device = torch.device(device)
        self.towers = deepcopy(examples.start.towers).to(self.device)
        self.optimizer = Optimizer(self.towers, examples.settings)
        self.seed = examples.settings.seed
        split = examples.timeline.split
        sessions = sum(sum(block.sessions) for block in examples.blocks if block.period < split)
        by_log = int(np.clip(sessions // STEPS_WANTED, *BATCH_SIZES))
        self.batch_size = examples.settings.batch_size or by_log
        self.sessions_seen = 0

    def plan(self, periods: range, number: int = 0) -> list[BatchPlan]:
        """The batches of one pass, which differ with its `number`."""
        random = np.random.default_rng([self.seed, number])
        return planned(self.examples, periods, self.batch_size, random)

    def train(self, plans: list[BatchPlan], rates: Floats, until: int, dropout: float = 0) -> float:
        """Take a step on each batch at its rate, and give the mean loss."""
        self.towers.train()
        loss = self._run(plans, rates, until, dropout)
        seen = torch.tensor(sum(len(plan.picks) for plan in plans), device=self.device)
        self.sessions_seen += int(distributed.total(seen))
        return loss

    @torch.no_grad()
    def validate(self, plans: list[BatchPlan], until: int) -> float:
        """The mean loss, with the same negatives every time."""
        self.towers.eval()
        return self._run(plans, None, until, None)

    def release(self, until: int) -> Release:
        towers = deepcopy(self.towers).cpu().eval()
        return replace(self.examples.start, towers=towers, trained_through=to_datetime(until))

    def state(self) -> dict[str, Tensor]:
        return {name: each.to("cpu", copy=True) for name, each in self.optimizer.state().items()}

    def restore(self, state: dict[str, Tensor]) -> None:
        for name, tensor in self.optimizer.state().items():
            tensor.copy_(state[name])

    def _run(
        self, plans: list[BatchPlan], rates: Floats | None, until: int, dropout: float | None
    ) -> float:
        moment = 0 if rates is None else self.sessions_seen
        random = np.random.default_rng([self.seed, moment, distributed.rank()])
        torch.default_generator.manual_seed(int(random.integers(2**62)))
        sums = torch.zeros(2, device=self.device)
        for step, plan in enumerate(plans):
            batch = build(self.examples, plan, until, random, dropout)
            result = forward(self.towers, self.examples, batch)
            loss = softmax_loss(result.scores, batch)
            sums[0] += loss.detach()
            sums[1] += float(batch.target_weight.sum())
            if rates is not None:
                networks, rows = self.optimizer.gradients(loss, result.table)
                table = distributed.merged(result.table_rows, rows)
                self.optimizer.step(distributed.total(networks), *table, float(rates[step]))
        total, weight = distributed.total(sums).tolist()
        if not np.isfinite(total):
            raise DivergedError(
                "Training diverged. Lower `training.learning_rate` and "
                "`training.embedding_learning_rate`, or try another `model.similarity`."
            )
        return float(total / weight) if weight else 0.0
