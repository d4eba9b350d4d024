"""The pipelines' steps. Each takes the run, does its part, and returns a line saying what it did.

The CLI, the Python API and the DAGs all come through `perform`.
"""

import time
from importlib import import_module

from twotower.pipeline.runs import Run
from twotower_core.errors import RefusedError

# A step's module is imported when it is needed: an hourly task should not wait for PyTorch.
_MODULES = {
    "validate": "validate",
    "materialize": "validate",
    "train": "train",
    "evaluate": "train",
    "register": "register",
    "index": "index",
    "gate": "gate",
    "promote": "index",
    "reindex": "index",
    "publish": "publish",
    "tidy": "tidy",
}


def perform(run: Run, step: str) -> str:
    """Raises `RefusedError` from the gate, once the refusal is on record."""
    started = time.perf_counter()
    summary: str = getattr(import_module(f"twotower.pipeline.steps.{_MODULES[step]}"), step)(run)
    run.record.seconds[step] = time.perf_counter() - started
    run.save()
    if step == "gate" and (verdict := run.record.verdict) and verdict.outcome == "refuse":
        perform(run, "tidy")
        raise RefusedError(f"{verdict.explanation}\nThe report is {run.report}")
    return summary
