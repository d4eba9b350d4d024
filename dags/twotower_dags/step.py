"""The Airflow operator for one step of a pipeline."""

import signal
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from airflow.sdk import BaseOperator, BaseOperatorLink, Context
from airflow.sdk.exceptions import AirflowFailException

from twotower.pipeline.pipelines import Step
from twotower_core.errors import InputError, RefusedError, redacted_exceptions
from twotower_core.redaction import redact_logs


class MLflowLink(BaseOperatorLink):
    name = "MLflow run"

    def get_link(self, operator: BaseOperator, *, ti_key: Any) -> str:
        return operator.link if isinstance(operator, StepOperator) else ""


class StepOperator(BaseOperator):
    """Runs the step that has this task's id, and returns its summary."""

    operator_extra_links = (MLflowLink(),)

    def __init__(self, *, spec_path: str, pipeline: str, mlflow_ui: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.spec_path = spec_path
        self.pipeline = pipeline
        self.mlflow_ui = mlflow_ui
        self.link = ""
        self.running = False

    @redacted_exceptions()
    def execute(self, context: Context) -> str:
        from twotower.pipeline.runner import run_step  # Parsing a DAG should not wait for it.

        redact_logs()
        self.running = True
        try:
            summary, record = run_step(
                Path(self.spec_path),
                self.pipeline,
                context["run_id"],
                Step[self.task_id],
                cutoff=cutoff_of(context),
                local=context["params"].get("local", False),
                accept_changes=context["params"].get("accept_changes", False),
            )
        except (InputError, RefusedError) as error:
            # A retry would end the same way. The note shows on the run's page.
            context["ti"].update_dagrun_note(str(error)[:1000])
            raise AirflowFailException(str(error)) from None
        finally:
            self.running = False
        if record.mlflow_run and self.mlflow_ui:
            experiment, run = record.mlflow_run
            self.link = f"{self.mlflow_ui}/#/experiments/{experiment}/runs/{run}"
        self.log.info("%s", summary)
        return summary

    def on_kill(self) -> None:
        """Unwind the step, which ends its Ray job. By itself Airflow would let it run on.

        Airflow retries after `SystemExit`, unless it was a person who ended the task.
        """
        if self.running:
            raise SystemExit(128 + signal.SIGTERM)


def cutoff_of(context: Context) -> datetime | None:
    """The time up to which a run sees data: a backfill's date, the `cutoff` given, or None."""
    if context["dag_run"].run_type == "backfill":
        return context["dag_run"].logical_date
    if given := context["params"].get("cutoff"):
        cutoff = datetime.fromisoformat(given)
        return cutoff if cutoff.tzinfo else cutoff.replace(tzinfo=UTC)
    return None
