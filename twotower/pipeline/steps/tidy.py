"""The end of every run: leave a report, and keep the home and the storage from growing."""

import re
import time
from contextlib import suppress
from datetime import datetime

from twotower.pipeline.runs import RECORD, WORK, Run, runs_folder, tables_in_use
from twotower.pipeline.step_results import Indexed, Registered, StepResult
from twotower_core.errors import TwotowerError
from twotower_core.runtime.files import DRAFT_PREFIX, remove, write_text
from twotower_features.materialization.pruning import prune
from twotower_serving.api import served_log
from twotower_serving.index.pruning import prune_indexes

ABANDONED_AFTER_SECONDS = 2 * 24 * 3600


def tidy(run: Run) -> StepResult:
    reported = _report(run) if run.record.version else ""
    if run.record.pipeline != "features":
        _prune_releases(run)
    elif run.settings.storage_uri:
        with suppress(TwotowerError):  # Features do not depend on Milvus, and a later run will do.
            prune_indexes(run.spec, run.settings, run.kept_signatures())
    prune(run.spec, run.settings)
    served_log.prune(run.spec, run.settings)
    _prune_leftovers(run)
    _prune_failed_jobs(run)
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
    from twotower_serving.registry.promotion_history import promotions

    with promotions(run.registry) as history:
        just_replaced = [move.version for move in history.history[-2:]]
        keep = {*history.kept_versions, *just_replaced, *filter(None, [run.record.prepares])}
        prune_indexes(run.spec, run.settings, keep)
        run.registry.prune_copies(keep)


def _prune_leftovers(run: Run) -> None:
    """Remove the run's working files, and what abandoned runs and killed writers left."""
    home, slug = run.settings.home, run.spec.slug
    runs = runs_folder(run.spec, run.settings)
    for name in {each.split("/")[0] for each in runs.names() if f"/{WORK}/" in each}:
        if _is_abandoned(runs.modified(f"{name}/{RECORD}")):
            (runs / name / WORK).clear()
    leftovers = [*home.rglob(f"{DRAFT_PREFIX}*")]
    if (mounted := run.settings.storage().path) != home.absolute():
        leftovers += (home / "runs" / slug).glob("*")
        leftovers += mounted.glob(f"*/{slug}/**/{DRAFT_PREFIX}*") if mounted else ()
    for path in leftovers:
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime > ABANDONED_AFTER_SECONDS:
                remove(path)
    run.remove_work()


def _prune_failed_jobs(run: Run) -> None:
    """Remove the files that a cluster's failed training jobs left in the storage for a retry."""
    storage = run.settings.storage()
    for name in storage.children():
        if re.fullmatch(rf"{run.spec.name}-[0-9a-f]{{16}}", name):
            job = storage / name
            if (files := job.names()) and all(_is_abandoned(job.modified(each)) for each in files):
                job.clear()


def _is_abandoned(modified: datetime | None) -> bool:
    return modified is None or time.time() - modified.timestamp() > ABANDONED_AFTER_SECONDS
