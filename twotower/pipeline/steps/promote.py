"""Make the challenger the champion, if the gate said so."""

from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Indexed, Judged, Registered, StepResult, Trained
from twotower_core.errors import RefusedError
from twotower_serving.index.snapshots import make_current
from twotower_serving.registry.promotion_history import promotions
from twotower_serving.registry.versions import CHAMPION


def promote(
    run: Run, trained: Trained, registered: Registered, indexed: Indexed, judged: Judged
) -> StepResult:
    version = registered.version
    if judged.verdict.outcome != "promote":
        return StepResult(summary="nothing changed")
    with promotions(run.registry) as history:
        live = run.registry.resolve(CHAMPION)
        if live != version:
            if live != trained.champion or history.held:
                raise RefusedError(
                    f"Version {live} went live during this run, and version {version} was "
                    "not compared with it. Run again, or promote it yourself."
                )
            history.move(version, "gate")
        history.finish(version)
    make_current(run.spec, run.settings, indexed.snapshot)
    return StepResult(summary=f"version {version} is `{CHAMPION}`")
