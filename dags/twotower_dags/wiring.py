"""The DAGs of each spec, with one task for each step of the pipeline of the same name."""

import os
import re
from datetime import timedelta
from itertools import cycle
from pathlib import Path
from urllib.parse import urlsplit

from airflow.sdk import DAG, Asset, AssetOrTimeSchedule, CronTriggerTimetable, Param, chain, task
from airflow.sdk.exceptions import AirflowFailException

from twotower.pipeline.pipelines import PIPELINES
from twotower_core.errors import InputError
from twotower_core.spec import Spec
from twotower_dags.step import StepOperator

PURPOSE = {
    "features": "Validate new data and bring Feast's features up to date.",
    "retrain": "Train a challenger, and promote it if the gate agrees.",
    "refresh": "Bring new, changed and closed items into the index, with no retraining.",
    "publish": "Publish the champion's vectors, if the alias has been moved in MLflow.",
}
PRODUCT = {"features": "features", "retrain": "model", "refresh": "index"}


def dags_from_environment() -> dict[str, DAG]:
    """The DAGs of the specs in TWOTOWER_SPECS. A bad spec gets one DAG that says what is wrong."""
    paths = [Path(path) for path in os.environ.get("TWOTOWER_SPECS", "").split(os.pathsep) if path]
    if not paths:
        raise InputError(f"Set TWOTOWER_SPECS to your specs' paths, joined by `{os.pathsep}`.")
    dags: dict[str, DAG] = {}
    for path, mlflow_ui in zip(paths, cycle(_mlflow_uis())):
        try:
            spec = Spec.load(path)
            if f"{spec.name}_retrain" in dags:
                raise InputError(f"{path}: an earlier spec is also named `{spec.name}`.")
            made = [
                _dag(spec, path.absolute(), pipeline, mlflow_ui)
                for pipeline in PIPELINES
                if pipeline != "publish" or spec.serving.publish_embeddings
            ]
        except InputError as error:
            made = [_complaint(path, str(error))]
        dags |= {dag.dag_id: dag for dag in made}
    return dags


def _dag(spec: Spec, path: Path, pipeline: str, mlflow_ui: str) -> DAG:
    steps = PIPELINES[pipeline]
    assets = {
        name: Asset(name=f"{spec.name}_{product}", uri=f"twotower://{spec.name}/{product}")
        for name, product in PRODUCT.items()
    }
    schedule: CronTriggerTimetable | AssetOrTimeSchedule | None = None
    if cron := getattr(spec.schedule, pipeline):
        # A new DAG waits for its next time, unless it has only just missed one.
        just_missed = timedelta(minutes=5)
        schedule = CronTriggerTimetable(cron, timezone=spec.timezone, run_immediately=just_missed)
        if pipeline == "refresh":  # The catalogue may have moved on while a model trained.
            schedule = AssetOrTimeSchedule(timetable=schedule, assets=[assets["retrain"]])

    with DAG(
        f"{spec.name}_{pipeline}",
        description=PURPOSE[pipeline],
        doc_md="\n".join([PURPOSE[pipeline], "", *(f"1. `{s.name}`: {s.value}" for s in steps)]),
        schedule=schedule,
        catchup=False,
        max_active_runs=1,
        params={} if pipeline == "publish" else _params(),
        tags={"twotower", spec.name},
    ) as dag:
        tasks = {
            step.name: StepOperator(
                task_id=step.name,
                doc_md=step.value,
                spec_path=str(path),
                pipeline=pipeline,
                mlflow_ui=mlflow_ui,
                retries=2,
                retry_delay=timedelta(minutes=1),
                execution_timeout=timedelta(hours=12 if step.name == "train" else 2),
                max_active_tis_per_dag=1,  # A backfill does not heed `max_active_runs`.
            )
            for step in steps
        }
        chain(*tasks.values())
    if pipeline == "publish":
        return dag
    tasks["materialize"].outlets.append(assets["features"])
    if pipeline != "features":
        tasks["publish"].inlets.append(assets["features"])
        tasks["publish"].outlets.append(assets[pipeline])
    if pipeline == "refresh":
        tasks["reindex"].inlets.append(assets["retrain"])
    return dag


def _params() -> dict[str, Param]:
    return {
        "cutoff": Param(
            None,
            type=["null", "string"],
            format="date-time",
            description="Use only events before this time. Leave it empty to use them all.",
        ),
        "accept_changes": Param(
            False, type="boolean", description="Accept tables that have shrunk or changed a lot."
        ),
        "local": Param(
            False, type="boolean", description="Work in the task's own process, without Ray."
        ),
    }


def _complaint(path: Path, problem: str) -> DAG:
    """A DAG that states a spec's problem. An import error would hide the other specs' DAGs."""

    @task
    def read_spec() -> None:
        raise AirflowFailException(problem)

    with DAG(
        "twotower_bad_spec_" + re.sub(r"\W+", "_", str(path), flags=re.ASCII).strip("_")[-200:],
        description=problem[:2000],
        schedule="@hourly",
        catchup=False,
        is_paused_upon_creation=False,
        tags={"twotower"},
    ) as dag:
        read_spec()
    return dag


def _mlflow_uis() -> list[str]:
    """Where a browser finds MLflow: one address for every spec, or one each. Empty if nowhere."""
    if given := os.environ.get("TWOTOWER_MLFLOW_UI"):
        return [address.rstrip("/") for address in given.split(",")]
    uri = urlsplit(os.environ.get("MLFLOW_TRACKING_URI", ""))
    without_login = uri._replace(netloc=uri.netloc.rpartition("@")[2]).geturl().rstrip("/")
    return [without_login if uri.scheme.startswith("http") else ""]
