"""Running steps: a whole pipeline in this process, or one step for Airflow."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any, get_type_hints

from twotower.pipeline.move_to_storage import move_to_storage
from twotower.pipeline.pipelines import PIPELINES, Step
from twotower.pipeline.run_record import RunRecord
from twotower.pipeline.runs import RUN_LOCK, Run
from twotower.pipeline.step_results import Judged, StepResult
from twotower_core.errors import RefusedError, TwotowerError
from twotower_core.runtime.progress import Progress, Watcher, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import hold, try_hold


def run_pipeline(
    spec: Spec,
    pipeline: str,
    frames: Mapping[str, Any],
    watcher: Watcher,
    *,
    cutoff: datetime | None = None,
    local: bool = False,
    accept_changes: bool = False,
    prepares: str | None = None,
) -> Run:
    """Do every step of a pipeline, once any other such run of the spec has ended."""
    settings = Settings.from_environment(spec)
    with ExitStack() as held:

        def wait(progress: Progress) -> str:
            held.enter_context(hold(spec, settings, RUN_LOCK))
            return "another run of this spec has finished"

        if not held.enter_context(try_hold(spec, settings, RUN_LOCK)):
            watcher("wait", wait)
        run = held.enter_context(
            Run.start(spec, pipeline, None, cutoff, local=local, accept_changes=accept_changes)
        )
        run.frames, run.record.prepares = frames, prepares
        try:
            for step in PIPELINES[pipeline]:
                watcher(step.name, partial(_perform, run, step))
        finally:
            with suppress(TwotowerError):  # Pruning will see to it.
                run.remove_work()
    return run


def run_step(
    spec_path: Path,
    pipeline: str,
    run_id: str,
    step: Step,
    *,
    cutoff: datetime | None,
    local: bool = False,
    accept_changes: bool = False,
) -> tuple[str, RunRecord]:
    """Do one step of a run whose earlier steps other processes did. Gives its summary and record.

    A step can be repeated. A `cutoff` makes the run a backfill, which sees only earlier events.
    """
    spec = Spec.load(spec_path)
    move_to_storage(spec, Settings.from_environment(spec))
    if step is PIPELINES[pipeline][0]:
        run = Run.start(spec, pipeline, run_id, cutoff, local=local, accept_changes=accept_changes)
    else:
        run = Run.resume(spec, pipeline, run_id)
    with run:
        return _perform(run, step, unwatched), run.record


def _perform(run: Run, step: Step, progress: Progress) -> str:
    """Call a step with the earlier results that its parameters name, and record its own.

    A refusal by the gate ends the run with a `RefusedError`, once it is on record.
    """
    started, run.progress = time.perf_counter(), progress
    # It is imported only now: an hourly task should not wait for PyTorch.
    module = import_module(f"twotower.pipeline.steps.{step.name}")
    function: Callable[..., StepResult] = getattr(module, step.name)
    inputs = {
        name: kind
        for name, kind in get_type_hints(function).items()
        if name not in ("run", "return")
    }
    result = function(run, **{name: run.record.result(kind) for name, kind in inputs.items()})
    run.record.add(result)
    run.record.seconds[step.name] = time.perf_counter() - started
    run.save()
    if isinstance(result, Judged) and result.verdict.outcome == "refuse":
        _perform(run, Step.tidy, progress)
        raise RefusedError(f"{result.verdict.explanation}\nThe report is {run.report}")
    return result.summary
