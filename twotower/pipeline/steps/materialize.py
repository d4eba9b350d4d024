"""Bring the features in Feast up to date."""

from twotower.pipeline.results import StepResult
from twotower.pipeline.runs import Run
from twotower_features.materialization import materialize as features


def materialize(run: Run) -> StepResult:
    written = features.materialize(run.market, run.settings, run.as_of, run.progress)
    where = "Feast" if written.online else "Feast's offline store; newer features stay online"
    return StepResult(
        summary=f"{written.users:,} users and {written.items:,} items written to {where}"
    )
