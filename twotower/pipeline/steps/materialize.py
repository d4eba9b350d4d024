"""Bring the features in Feast up to date, for the spec and for each kept release."""

from twotower.pipeline.results import StepResult, Validated
from twotower.pipeline.runs import Run
from twotower_features.materialization import materialize as features


def materialize(run: Run, validated: Validated) -> StepResult:
    others, frozen = [], []
    for version, signature in run.kept_signatures().items():  # An alias may have moved since.
        if market := run.market_under(signature):
            others.append(market)
        elif version not in validated.lapsed:
            frozen.append(signature)
    written = features.materialize(
        run.market, run.settings, run.as_of, run.progress, others=others, frozen=frozen
    )
    where = "Feast" if written.online else "Feast's offline store; newer features stay online"
    return StepResult(
        summary=f"{written.users:,} users and {written.items:,} items written to {where}"
    )
