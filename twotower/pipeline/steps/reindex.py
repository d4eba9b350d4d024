"""Give the champion, and every other version with an alias, today's catalogue."""

from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Indexed, StepResult
from twotower_core.errors import TwotowerError
from twotower_serving.index.snapshots import covers, make_current
from twotower_serving.registry.versions import CHAMPION


def reindex(run: Run) -> StepResult:
    if version := run.record.prepares:
        snapshot = run.index(version, run.take_snapshot()).snapshot.name
        return Indexed(summary=f"version {version} is ready to serve", snapshot=snapshot)
    aliases = run.registry.aliases()
    champion = aliases.get(CHAMPION)
    if champion is None:
        return StepResult(summary="nothing changed: there is no champion yet")
    if run.record.cutoff:
        return StepResult(summary="nothing changed: a backfill leaves the live index alone")
    built = run.index(champion, snapshot := run.take_snapshot())
    make_current(run.spec, run.settings, snapshot)
    problems = []
    for version, signature in run.kept_signatures().items():  # A server may follow any alias.
        if version in aliases.values() and covers(run.spec, run.settings, snapshot, signature):
            try:
                run.index(version, snapshot)
            except TwotowerError as error:  # It must not stop the champion's refresh.
                problems.append(f"Version {version} is left to be searched in memory. {error}")
    summary = f"version {champion} now serves {len(built.catalogue):,} items from {built.name}"
    return Indexed(summary="\n".join([summary, *problems]), snapshot=snapshot)
