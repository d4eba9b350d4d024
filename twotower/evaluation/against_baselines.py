"""`twotower evaluate`: a release beside the rules, DeepMF, its ablations and a current feed."""

import time
from pathlib import Path

import polars as pl

from twotower.evaluation.current_feed import read_feeds
from twotower_core.data.market import Market
from twotower_core.errors import InputError
from twotower_core.release import Release
from twotower_core.release_manifest import Ablation
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.threads import one_thread
from twotower_training.evaluation.baselines.deepmf import DeepMF
from twotower_training.evaluation.baselines.given_feeds import GIVEN, GivenFeeds
from twotower_training.evaluation.bootstrap import mean_outcomes
from twotower_training.evaluation.results import (
    DEEPMF,
    OURS,
    RETRAINED,
    Comparison,
    Cost,
    CurrentFeed,
)
from twotower_training.evaluation.scoring import (
    Recommender,
    evaluate,
    recommender_of,
    score_methods,
)
from twotower_training.loop import fit

ABLATIONS = {
    "without logQ": Ablation(logq=False),
    "without the shared table": Ablation(shared_table=False),
    "without spatial batches": Ablation(spatial_batches=False),
    "user ids for history": Ablation(history=False),
}


@one_thread()
def compare(
    market: Market,
    split: int,
    release: Release,
    *,
    baselines: bool = False,
    ablate: bool = False,
    recommendations: Path | None = None,
    progress: Progress = unwatched,
) -> Comparison:
    """Score a release, and whatever is asked for beside it, on the sessions from `split` on.

    They are those of the market's users. Whatever is trained here learns from the events of the
    whole market before the split.
    Our own model is then retrained too, which gives a cost on this machine and a control.
    """
    given = _score_given(market, split, recommendations) if recommendations else None
    variants = {RETRAINED: Ablation()} if baselines or ablate else {}
    variants |= ABLATIONS if ablate else {}

    others: list[Recommender] = []
    costs = {}
    for name, ablation in variants.items():
        started = time.process_time()
        variant = fit(
            market.whole, split, ablation=ablation, progress=_noting(progress, name)
        ).scored
        spent = time.process_time() - started
        costs[name] = Cost(models=1, parameters=variant.parameters, cpu_seconds=spent)
        others.append(recommender_of(market, split, name, variant, alone=False))
    if baselines:
        started = time.process_time()
        deepmf = DeepMF.fit(market, split, progress)
        spent = time.process_time() - started
        costs[DEEPMF] = Cost(
            models=len(deepmf.models), parameters=deepmf.parameters, cpu_seconds=spent
        )
        others.append(deepmf)

    scored = evaluate(market, split, {OURS: release}, progress, others)
    ours = scored.outcomes[OURS]
    return Comparison(
        evaluation=scored.summary,
        leads={
            name: mean_outcomes(ours, less=each)
            for name, each in scored.outcomes.items()
            if name != OURS
        },
        costs=costs,
        current_feed=None if given is None else _beside(ours, *given),
    )


def _score_given(market: Market, split: int, path: Path) -> tuple[pl.DataFrame, int]:
    """A file's outcomes with the `length` of each session's feed, and its rows set aside."""
    listed, set_aside = read_feeds(market, path)
    feeds = GivenFeeds.of(market, listed)
    outcomes = score_methods(market, split, [feeds]).outcomes[GIVEN]
    length = feeds.in_force(outcomes["user"], outcomes["time"].dt.epoch("us").to_numpy())["length"]
    if not length.sum():
        raise InputError(
            f"{path} has no feed for any of the {outcomes.height:,} held-out sessions. Its users "
            f"must be spelled as in the events, such as `{outcomes['user'][0]}`, and a feed with a "
            "time counts only for sessions from that time on."
        )
    return outcomes.with_columns(length), set_aside


def _beside(ours: pl.DataFrame, theirs: pl.DataFrame, set_aside: int) -> CurrentFeed:
    covered = theirs["length"] > 0
    ours, theirs = ours.filter(covered), theirs.filter(covered)
    return CurrentFeed(
        sessions=ours.height,
        median_length=theirs.select(pl.median("length")).item(),
        rows_set_aside=set_aside,
        ours=mean_outcomes(ours),
        theirs=mean_outcomes(theirs),
        lead=mean_outcomes(ours, less=theirs),
    )


def _noting(progress: Progress, name: str) -> Progress:
    return lambda done, total, note: progress(done, total, f"{name}: {note}")
