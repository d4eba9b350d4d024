"""Make the published vectors those of the champion."""

from twotower.pipeline.champion_vectors import publish_champion
from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import StepResult


def publish(run: Run) -> StepResult:
    record = run.record
    if record.prepares:
        return StepResult(summary="nothing: the champion is about to change")
    refreshed = record.pipeline == "refresh" and record.snapshot is not None
    return StepResult(
        summary=publish_champion(
            run.registry,
            run.store,
            run.release,
            run.progress,
            again=refreshed,
            read=run.market_under,
        )
    )
