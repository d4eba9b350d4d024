"""Bring the features in Feast up to date, for the spec and for each kept release."""

from datetime import UTC, datetime

from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import StepResult, Validated
from twotower_core.errors import TwotowerError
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
    if not (written.online or run.record.cutoff):
        _refuse_a_wrong_clock(features.materialized_through(run.spec, run.settings))
    where = "Feast" if written.online else "Feast's offline store; newer features stay online"
    return StepResult(
        summary=f"{written.users:,} users and {written.items:,} items written to {where}"
    )


def _refuse_a_wrong_clock(online_since: datetime | None) -> None:
    """Raise unless what kept a run from going online is another run that began later."""
    if online_since and online_since > datetime.now(UTC):
        raise TwotowerError(
            f"The online features were made on {online_since:%Y-%m-%d %H:%M} UTC, ahead of "
            "this machine's clock, so they were left as they are. Check the clock."
        )
