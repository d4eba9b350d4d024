import os
import re
import signal
import socket
import subprocess
from datetime import UTC, datetime

import pytest
import requests

from tests.browser import browser, page  # noqa: F401
from tests.processes import Dag, Family, edit_spec, logged_in
from tests.services import eventually, free_ports, program
from twotower.demo import sample_request
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.materialization.embeddings import published_release

pytestmark = pytest.mark.slow


def test_a_taken_port_is_named_before_anything_starts(simulation, tmp_path):
    from twotower.local.up import up

    spec, (api, mlflow) = simulation.write(tmp_path), free_ports(2)
    with socket.create_server(("127.0.0.1", 0)) as other:
        taken = other.getsockname()[1]
        with pytest.raises(InputError, match=f"Port {taken} is taken.*--airflow-port"):
            up([spec], port=api, airflow_port=taken, mlflow_port=mlflow)
    with pytest.raises(InputError, match="both named"):
        up([spec, spec])
    assert not (tmp_path / ".twotower").exists()


def test_an_operator_retrains_in_airflow_and_promotes_in_mlflow(simulation, tmp_path, page):  # noqa: F811
    from twotower.pipeline.run_record import RunRecord
    from twotower.pipeline.runs import RECORD, runs_folder

    schedule = {"features": "0 0 1 5 *", "refresh": None, "retrain": None, "publish": None}
    spec = edit_spec(simulation.write(tmp_path), schedule=schedule)
    name, family, output = simulation.spec.name, Family(), tmp_path / "output"
    ports = dict(zip(("--port", "--airflow-port", "--mlflow-port"), free_ports(3), strict=True))
    api, airflow, mlflow = (f"http://127.0.0.1:{port}" for port in ports.values())
    request = sample_request(simulation.spec, simulation.dataset())
    with output.open("w") as file:
        up = subprocess.Popen(
            [program("twotower"), "up", spec, *(f"{flag}={port}" for flag, port in ports.items())],
            env=os.environ | family.environment,
            stdout=file,
            stderr=file,
        )

    def said(pattern):
        assert up.poll() is None, output.read_text()
        return re.search(pattern, output.read_text())

    def release():
        return requests.post(f"{api}/v1/recommend", json=request).json().get("release")

    try:
        # With no model yet, `up` trains one.
        password = eventually(lambda: said(r"password (\w+)"))[1]
        session = logged_in(airflow, password)
        retrain = Dag(session, airflow, f"{name}_retrain")
        first = retrain.succeeds(1)["dag_run_id"]
        eventually(lambda: said(f"Version 1 of {name} is live at {api}"), 60)
        eventually(lambda: release() == "1", 60)
        links = retrain.call("GET", f"/dagRuns/{first}/taskInstances/gate/links")
        assert links["extra_links"]["MLflow run"].startswith(f"{mlflow}/#/experiments/")

        edit_spec(spec, gate={"approval": "manual"})
        page.goto(f"{airflow}/dags/{retrain.name}")
        page.locator("[name=username]").fill("admin")
        page.locator("[name=password]").fill(password)
        page.locator("[type=submit]").click()
        page.get_by_test_id("trigger-dag-button").click()
        dialog = page.get_by_role("dialog")
        dialog.get_by_role("checkbox", name="local").dispatch_event("click")
        dialog.get_by_role("button", name="Trigger", exact=True).click()
        eventually(lambda: len(retrain.runs()) == 2, 60)
        page.goto("about:blank")

        may = {"from_date": "2025-05-01T00:00:00Z", "to_date": "2025-05-02T00:00:00Z"}
        session.post(f"{airflow}/api/v2/backfills", json={"dag_id": f"{name}_features", **may})
        Dag(session, airflow, f"{name}_features").succeeds(1)
        runs = runs_folder(simulation.spec, Settings.from_environment(Spec.load(spec)))
        (record,) = runs.path.glob(f"features-backfill*/{RECORD}")
        cutoff = RunRecord.model_validate_json(record.read_bytes()).cutoff
        assert cutoff == datetime(2025, 5, 1, tzinfo=UTC)

        assert retrain.succeeds(2)["conf"]["local"]
        assert release() == "1"

        page.goto(f"{mlflow}/#/models/{name}")
        aliases = page.get_by_role("row", name="Version 2").get_by_role("cell", name="challenger")
        aliases.first.get_by_role("button").click()
        dialog.get_by_role("combobox").fill("champion")
        page.keyboard.press("Enter")
        dialog.get_by_role("heading").click()
        dialog.get_by_role("button", name="Save").click()
        eventually(lambda: release() == "2", 60)

        edit_spec(spec, schedule=schedule | {"publish": "* * * * *"})
        settings = Settings.from_environment(Spec.load(spec))
        eventually(lambda: published_release(simulation.spec, settings) == "2", 300)
        assert family.beyond_loopback() == []
    finally:
        up.send_signal(signal.SIGINT)
        up.wait(120)
    assert up.returncode == 0
    assert family.alive() == []
