"""Train a challenger."""

from pathlib import Path

from twotower.pipeline.comparison_split import Contest, plan_contest, rival, working_champion
from twotower.pipeline.runs import Run
from twotower.pipeline.step_results import Trained
from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.release import Release
from twotower_core.runtime.files import remove
from twotower_core.runtime.garbage import release_memory
from twotower_serving.registry.versions import CHAMPION
from twotower_training import loop
from twotower_training.evaluation.splitting import default_split
from twotower_training.examples.preparation import prepare


def train(run: Run) -> Trained:
    market, version = run.market, run.registry.resolve(CHAMPION)
    champion = working_champion(run, version)
    contest = (
        plan_contest(run, version, champion)
        if version and champion
        else Contest(default_split(market))
    )
    split = contest.split

    # Only a model that has not seen the held-out window may be carried into the challenger.
    unspoiled = contest.compared or (champion and to_micros(champion.trained_through) <= split)
    may_continue = run.spec.training.warm_start and unspoiled
    warm_start = rival(run, version, split) if version and may_continue else None
    examples = run.work / "examples"
    remove(examples)
    with run.training() as out:
        if run.record.local:
            prepare(market, split, examples, warm_start=warm_start)
            loop.train(examples, out, progress=run.progress)
        else:
            _train_on_ray(run, split, examples, out, warm_start)
    remove(examples)

    where = "in this process" if run.record.local else "on Ray Train"
    start = f", starting from version {version}" if warm_start else ""
    return Trained(
        summary=f"{run.model.final.parameters:,} parameters {where}{start}",
        champion=version,
        compared=contest.compared,
        doubt=contest.doubt,
        superseded=_is_superseded(run, version),
        split=to_datetime(split),
        training=run.model.record,
    )


def _train_on_ray(
    run: Run, split: int, examples: Path, out: Path, warm_start: Release | None
) -> None:
    from twotower_training.ray.launch import train_on_ray

    settings = run.settings
    is_shared = settings.ray_address and settings.storage_uri
    parts = run.store.scratch(run.key, run.record.started.timestamp()) if is_shared else None
    prepare(run.market, split, examples, parts=parts, warm_start=warm_start)
    run.market.unload()
    release_memory()
    train_on_ray(
        examples, out, run.spec, settings, run_id=run.key, parts=parts, progress=run.progress
    )
    if parts:
        parts.clear()


def _is_superseded(run: Run, champion: str | None) -> bool:
    if not (run.record.cutoff and champion):
        return False
    return run.registry.version(champion).trained_through >= to_datetime(run.market.end)
