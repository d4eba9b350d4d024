"""Give the champion today's catalogue."""

from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Indexed, StepResult
from twotower_serving.index.snapshots import make_current
from twotower_serving.registry.versions import CHAMPION


def reindex(run: Run) -> StepResult:
    if version := run.record.prepares:
        snapshot = run.index(version, run.take_snapshot()).snapshot.name
        return Indexed(summary=f"version {version} is ready to serve", snapshot=snapshot)
    champion = run.registry.resolve(CHAMPION)
    if champion is None:
        return StepResult(summary="nothing changed: there is no champion yet")
    if run.record.cutoff:
        return StepResult(summary="nothing changed: a backfill leaves the live index alone")
    built = run.index(champion, run.take_snapshot())
    make_current(run.spec, run.settings, built.snapshot.name)
    summary = f"version {champion} now serves {len(built.catalogue):,} items from {built.name}"
    return Indexed(summary=summary, snapshot=built.snapshot.name)
