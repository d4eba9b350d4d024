"""Real processes whose services are down say so, and print no password."""

import json
import logging
import os
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from tests.services import eventually, free_port
from twotower_serving.api.json_log import JsonLines

PASSWORD = "Xyzzy1%40Plugh2"
SPEC = "name: eats\nevents: {path: orders.csv, user: u, item: i, time: t}\n"

AIRFLOW_TASK = """
import sys, types, unittest.mock, structlog
from airflow.sdk.log import configure_logging
from twotower_dags.step import StepOperator
from twotower_core.settings import Settings

def fail(*arguments, **keywords):
    import requests
    try:
        requests.get(Settings().mlflow_uri)
    except OSError as error:
        raise RuntimeError(f"No answer from {Settings().mlflow_uri}") from error

sys.modules["twotower.pipeline.runner"] = types.SimpleNamespace(run_step=fail)
configure_logging(json_output=True)
task = StepOperator(task_id="gate", spec_path="spec.yaml", pipeline="retrain", mlflow_ui="")
params = {"cutoff": None, "accept_changes": False}
try:
    task.execute({"run_id": "run", "dag_run": unittest.mock.Mock(), "params": params})
except Exception:
    structlog.get_logger("task").exception("Task failed with exception")
"""


def assert_clean(text):
    assert "Xyzzy1" not in text and "Plugh2" not in text, text


@pytest.fixture
def start(tmp_path):
    """Start Python with one variable that names a closed port."""
    (tmp_path / "spec.yaml").write_text(SPEC)
    (tmp_path / "orders.csv").write_text("u,i,t\nann,a,2024-03-04\n")

    def start(variable, address, *arguments):
        environment = os.environ | {
            variable: address.format(f"ann:{PASSWORD}@127.0.0.1:{free_port()}"),
            "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
            "AIRFLOW_HOME": str(tmp_path),
            "no_proxy": "127.0.0.1",
        }
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, **output
        )

    return start


@pytest.mark.slow
def test_the_server_without_mlflow(start):
    port = free_port()

    def complaint():
        with suppress(httpx.TransportError):
            detail = httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).json()["detail"]
            return "MLflow failed" in detail and detail

    command = ["-m", "twotower", "serve", "spec.yaml", "--port", str(port)]
    with start("MLFLOW_TRACKING_URI", "http://{}", *command) as server:
        try:
            detail = eventually(complaint)
        finally:
            server.terminate()
        log = server.stdout.read()
    assert "http://127.0.0.1:" in detail and "MLflow failed" in log
    assert_clean(detail + log)


MILVUS = """
from twotower_core.settings import Settings
from twotower_serving.index.milvus.client import Milvus
with Milvus.connect(Settings()):
    pass
"""
STATUS, CHECK = (["-m", "twotower", name, "spec.yaml"] for name in ("status", "check"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variable", "address", "arguments", "message"),
    [
        ("MLFLOW_TRACKING_URI", "postgres+typo://{}/mlflow", STATUS, "MLflow failed"),
        ("TWOTOWER_REDIS_URL", "redis://{}/0", CHECK, "Cannot use Redis"),
        ("TWOTOWER_MILVUS_URI", "{}", ["-c", MILVUS], "Milvus is not working"),
        ("MLFLOW_TRACKING_URI", "http://{}", ["-c", AIRFLOW_TASK], "No answer from http://127"),
    ],
    ids=["database", "redis", "milvus", "airflow"],
)
def test_a_process_without_its_service(start, variable, address, arguments, message):
    with start(variable, address, *arguments) as process:
        output = process.stdout.read()
    assert message in output
    assert_clean(output)


def test_the_json_log_redacts_a_traceback_and_its_causes():
    error = RuntimeError("It failed.")
    error.__cause__ = OSError(f"redis://:{PASSWORD}@cache")
    record = logging.LogRecord("", 40, "", 0, "%s", (error.__cause__,), (RuntimeError, error, None))
    line = json.loads(JsonLines().format(record))
    assert line["message"] == "redis://cache"
    assert line["traceback"].startswith("OSError: redis://cache\n")
