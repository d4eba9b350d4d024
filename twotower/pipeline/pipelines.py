"""The pipelines, as lists of steps. Airflow imports this to draw them, so it stays light."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

PIPELINES = {
    "features": ("validate", "materialize", "tidy"),
    "retrain": (
        "validate",
        "materialize",
        "train",
        "evaluate",
        "register",
        "index",
        "gate",
        "promote",
        "publish",
        "tidy",
    ),
    "refresh": ("validate", "materialize", "reindex", "publish", "tidy"),
}

ABOUT = {
    "validate": "Read the tables and check them with Great Expectations.",
    "materialize": "Write the user and item features that changed to Feast.",
    "train": "Train the towers on Ray Train.",
    "evaluate": "Score the model on held-out sessions, beside the champion and two simple rules.",
    "register": "Register the release in MLflow as `challenger`.",
    "index": "Embed the catalogue and load the vectors into Milvus.",
    "gate": "Decide whether the challenger may go live.",
    "promote": "Move the alias `champion`, if the gate said so.",
    "reindex": "Embed today's catalogue with the champion's item tower, and switch to it.",
    "publish": "Publish the champion's user and item vectors as Feast features.",
    "tidy": "Write a retrain's report, and prune old indexes and working files.",
}


@dataclass(frozen=True)
class StepResult:
    summary: str
    mlflow_run: tuple[str, str] | None  # The experiment's id and the run's.


def run_step(
    spec_path: Path,
    pipeline: str,
    run_id: str,
    step: str,
    *,
    cutoff: datetime | None,
    local: bool = False,
    accept_changes: bool = False,
) -> StepResult:
    """Do one step of a run whose earlier steps may have been done by other processes.

    A step can be repeated. A `cutoff` makes the run a backfill, which sees only earlier events.
    """
    from twotower.pipeline.runner import perform
    from twotower.pipeline.runs import Run
    from twotower_core.spec import Spec

    spec = Spec.load(spec_path)
    if step == PIPELINES[pipeline][0]:
        run = Run.start(spec, pipeline, run_id, cutoff, local=local, accept_changes=accept_changes)
    else:
        run = Run.resume(spec, pipeline, run_id)
    return StepResult(perform(run, step), run.record.mlflow_run)
