"""How often the gate refuses an equal model, and how often it passes one that is .02 worse.

    python -m benchmarks.gate DATA/cities/spec.yaml DATA/nyc/spec.yaml

Models are trained with several seeds, and each is judged against each other one. A worse model is
one of them with noise in its weights, just enough to lose .02 of recall@10 on the whole window.
Smaller windows are random sets of its users.
"""

import argparse
from copy import deepcopy
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import polars as pl
import torch

from benchmarks.in_memory import read_market
from twotower.pipeline.gate.comparison import FLOORS, GateComparison
from twotower_core.data.market import Market
from twotower_core.release import Release
from twotower_core.runtime.threads import one_thread
from twotower_core.spec import Spec
from twotower_core.spec.operations import Gate
from twotower_training.evaluation.scoring import evaluate, outcomes_of
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit

LOSS, TOLERANCE = 0.02, 0.001
WINDOWS = (200, 1000, 3000, None)


def recall(outcomes: pl.DataFrame) -> float:
    return float(outcomes["recall@10"].to_numpy().mean())


def noisy(release: Release, noise: float, seed: int) -> Release:
    towers, random = deepcopy(release.towers), torch.Generator().manual_seed(seed)
    for weights in (towers.table, *(each.data for each in towers.parameters())):
        weights *= 1 + noise * torch.randn(weights.shape, generator=random)
    return replace(release, towers=towers)


def worsened(
    market: Market, split: int, release: Release, target: float, seed: int
) -> pl.DataFrame:
    """The outcomes of a release with as much noise as brings its recall down to a target."""
    low, high = 0.0, 1.0
    for _ in range(12):
        outcomes = outcomes_of(market, split, noisy(release, (low + high) / 2, seed))
        if abs(recall(outcomes) - target) < TOLERANCE:
            return outcomes
        low, high = (
            ((low + high) / 2, high) if recall(outcomes) > target else (low, (low + high) / 2)
        )
    raise RuntimeError(f"No noise gives a recall of {target:.3f}.")


def window(users: pl.Series, sessions: int | None, random: np.random.Generator) -> pl.Series:
    """Whether each session belongs to some random users who have about so many between them."""
    sizes = (
        users.value_counts()
        .sort("user")
        .sample(fraction=1, shuffle=True, seed=int(random.integers(2**32)))
    )
    enough = sizes.filter(pl.col("count").cum_sum() - pl.col("count") < (sessions or len(users)))
    return users.is_in(enough["user"].implode())


def passes(
    challenger: pl.DataFrame,
    champion: pl.DataFrame,
    rules: dict[str, pl.DataFrame],
    rows: pl.Series,
) -> bool:
    floors = {name: each.filter(rows) for name, each in rules.items()}
    comparison = GateComparison(Gate(), challenger.filter(rows), floors)
    return all(check.passed for check in comparison.against_champion(champion.filter(rows)))


@one_thread()
def measure(path: Path, seeds: int, draws: int) -> None:
    spec = Spec.load(path)
    market = read_market(spec)
    split, releases = default_split(market), {}
    for seed in range(seeds):
        training = spec.training.model_copy(update={"seed": seed})
        releases[f"seed {seed}"] = fit(
            replace(market, spec=spec.model_copy(update={"training": training})), split
        ).scored
    outcomes = evaluate(market, split, releases).outcomes
    rules, equal = {name: outcomes[name] for name in FLOORS}, [outcomes[name] for name in releases]
    target = float(np.mean([recall(each) for each in equal])) - LOSS
    worse = [
        worsened(market, split, each, target, seed) for seed, each in enumerate(releases.values())
    ]
    figures = {name: outcomes[name] for name in (*releases, *FLOORS)}
    print(
        spec.name,
        "recall@10:",
        ", ".join(f"{name} {recall(each):.3f}" for name, each in figures.items()),
    )

    users, random = equal[0]["user"], np.random.default_rng(0)
    for sessions in WINDOWS:
        trials = [
            (one, other, window(users, sessions, random))
            for one, other in permutations(range(seeds), 2)
            for _ in range(draws if sessions else 1)
        ]
        refused = sum(
            not passes(equal[one], equal[other], rules, rows) for one, other, rows in trials
        )
        passed = sum(passes(worse[one], equal[other], rules, rows) for one, other, rows in trials)
        print(
            f"{sessions or len(users):>7,} sessions, of {len(trials)} trials: "
            f"refused {refused} equal models, passed {passed} worse ones",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("specs", type=Path, nargs="+")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--draws", type=int, default=5, help="windows for each pair of seeds")
    arguments = parser.parse_args()
    for spec_path in arguments.specs:
        measure(spec_path, arguments.seeds, arguments.draws)
