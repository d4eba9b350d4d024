"""The end of every run: leave a report, and keep the home from growing."""

import time

from twotower.pipeline.runs import WORK, Run, runs_folder, tables_in_use
from twotower.pipeline.step_results import Indexed, Registered, StepResult
from twotower_core.runtime.files import DRAFT_PREFIX, remove, write_text
from twotower_features.materialization.pruning import prune

ABANDONED_AFTER_SECONDS = 2 * 24 * 3600


def tidy(run: Run) -> StepResult:
    reported = _report(run) if run.record.version else ""
    if run.record.pipeline != "features":
        _prune_releases(run)
    prune(run.spec, run.settings)
    _prune_leftovers(run)
    run.store.prune(tables_in_use(run.spec, run.settings))
    return StepResult(summary=f"{reported}old files pruned")


def _report(run: Run) -> str:
    from twotower.report.render import render_report

    registered = run.record.result(Registered)
    index = run.index(registered.version, run.record.result(Indexed).snapshot)
    vectors = index.release.exported(index.items.vectors)
    write_text(run.report, render_report(run.record, index.catalogue, vectors))
    run.registry.attach(registered.mlflow_run[1], run.report)
    return "report written, "


def _prune_releases(run: Run) -> None:
    from twotower_serving.index.index import prune_indexes
    from twotower_serving.registry.promotion_history import promotions

    with promotions(run.registry) as history:
        just_replaced = [move.version for move in history.history[-2:]]
        keep = {*history.kept_versions, *just_replaced, *filter(None, [run.record.prepares])}
        prune_indexes(run.spec, run.settings, keep)
        run.registry.prune_copies(keep)


def _prune_leftovers(run: Run) -> None:
    runs = runs_folder(run.spec, run.settings)
    leftovers = [*runs.glob(f"*/{WORK}"), *run.settings.home.rglob(f"{DRAFT_PREFIX}*")]
    for path in leftovers:
        if path.exists() and time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
            remove(path)
    remove(run.work)
