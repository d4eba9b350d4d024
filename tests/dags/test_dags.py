import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import pytest

from twotower.pipeline.pipelines import PIPELINES
from twotower_core.errors import InputError, RefusedError, TwotowerError

pytestmark = pytest.mark.slow

EVENTS = "events: {path: orders.csv, user: u, item: i, time: t}\n"
SPECS = {
    "eats": "name: eats\ntimezone: Asia/Muscat\n",
    "typo": "name: typo\nschedule: {retrain: mondays}\n",
    "rides": "name: rides\nschedule: {refresh: null}\n",
    "twin": "name: eats\n",
}
JUNE = datetime(2025, 6, 1, tzinfo=UTC)


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dags")
    for name, text in SPECS.items():
        (folder / f"{name}.yaml").write_text(text + EVENTS)
    variables = {
        "AIRFLOW_HOME": str(folder),
        "MLFLOW_TRACKING_URI": "https://me:secret@mlflow.example/",
        "TWOTOWER_SPECS": os.pathsep.join(str(folder / f"{name}.yaml") for name in SPECS),
    }
    return os.environ | variables


@pytest.fixture
def dags(environment):
    with mock.patch.dict(os.environ, environment):
        from twotower_dags.wiring import dags_from_environment

        yield dags_from_environment()


def context(run_type="scheduled", **params):
    return {
        "run_id": "run",
        "dag_run": SimpleNamespace(run_type=run_type, logical_date=JUNE),
        "params": {"cutoff": None, "accept_changes": False} | params,
        "ti": mock.Mock(),
    }


def test_parsing_imports_nothing_heavy(environment):
    script = "import sys, twotower_dags.twotower_specs as file; print(*vars(file), *sys.modules)"
    names = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    heavy = {
        "duckdb",
        "feast",
        "great_expectations",
        "mlflow",
        "polars",
        "pymilvus",
        "ray",
        "torch",
    }
    assert "rides_retrain" in names.split()
    assert heavy.isdisjoint(names.split())


def test_a_dag_is_its_pipeline_in_a_row(dags):
    for pipeline in PIPELINES:
        dag, steps = dags[f"eats_{pipeline}"], [step.name for step in PIPELINES[pipeline]]
        assert [dag.get_task(step).downstream_task_ids for step in steps] == [
            *({step} for step in steps[1:]),
            set(),
        ]
        assert dag.max_active_runs == 1
        assert all(task.retries and task.execution_timeout and task.doc_md for task in dag.tasks)


def test_schedules_come_from_the_spec(dags):
    retrain = dags["eats_retrain"].timetable
    assert (retrain.expression, retrain.timezone) == ("0 0 * * 0", "Asia/Muscat")
    assert dags["rides_refresh"].schedule is None
    assert dags["eats_publish"].timetable.expression == "*/2 * * * *"


def test_a_retrain_sets_off_a_refresh(dags):
    (model,) = dags["eats_retrain"].get_task("publish").outlets
    assert list(dags["eats_refresh"].timetable.asset_condition.objects) == [model]


def test_a_bad_spec_is_explained_and_hides_no_other(dags):
    problems = [dag.description for name, dag in dags.items() if "bad_spec" in name]
    assert len(dags) == 2 * 4 + 2
    assert "`mondays` is not a cron line" in problems[0]
    assert "also named `eats`" in problems[1]


@pytest.mark.parametrize(
    ("given", "cutoff"),
    [
        (context(), None),
        (context("backfill"), JUNE),
        (context("manual"), None),
        (context("manual", cutoff="2025-06-01T04:00:00+04:00"), JUNE),
    ],
)
def test_a_step_gets_its_cutoff_and_links_to_mlflow(dags, given, cutoff):
    task = dags["eats_retrain"].get_task("register")
    with mock.patch(
        "twotower.pipeline.runner.run_step", return_value=("", mock.Mock(mlflow_run=("1", "abc")))
    ) as run:
        task.execute(given)
    assert run.call_args.kwargs["cutoff"] == cutoff
    assert task.link == "https://mlflow.example/#/experiments/1/runs/abc"


@pytest.mark.parametrize("kind", [InputError, RefusedError, TwotowerError])
def test_only_a_failure_that_may_pass_is_retried(dags, kind):
    from airflow.sdk.exceptions import AirflowFailException

    given, final = context(), kind is not TwotowerError
    with (
        mock.patch("twotower.pipeline.runner.run_step", side_effect=kind("The reason.")),
        pytest.raises(AirflowFailException if final else TwotowerError, match="The reason"),
    ):
        dags["eats_retrain"].get_task("gate").execute(given)
    assert given["ti"].update_dagrun_note.called == final


def test_sigterm_unwinds_a_step_and_airflow_retries_it(dags):
    from airflow.sdk.execution_time import task_runner

    task, given = dags["eats_retrain"].get_task("evaluate"), context()
    instance = mock.Mock(task=task, _ti_context_from_server=None)
    previous = signal.getsignal(signal.SIGTERM)
    try:
        with (
            mock.patch(
                "twotower.pipeline.runner.run_step",
                side_effect=lambda *_, **__: signal.raise_signal(signal.SIGTERM),
            ),
            mock.patch.object(task_runner, "_prepare", lambda *_: task.execute(given)),
            mock.patch.object(task_runner, "_handle_current_task_failed") as retry_if_allowed,
        ):
            retry_if_allowed.return_value = (None, "up_for_retry")
            state, _, error = task_runner._run_task_and_map_outcome(instance, given, mock.Mock())
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert state == "up_for_retry"
    assert not isinstance(error, Exception)  # A step's `except Exception` must not swallow it.
