"""docker-compose.yml at work: PostgreSQL, Redis, S3, MLflow, two Ray nodes, Airflow and the API."""

import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest
import requests
import yaml

from tests.deploy.compose import Stack
from tests.processes import Dag, Family, edit_spec, logged_in
from tests.services import eventually, program
from twotower.demo import sample_request

pytestmark = pytest.mark.slow

LOOKUP = """
import sys, feast
store = feast.FeatureStore(repo_path=sys.argv[1])
found = store.get_online_features(["user_history:event_count"], [{"user_id": sys.argv[2]}])
print(found.to_dict()["event_count"][0])
"""


def test_a_retrain_is_cancelled_killed_and_rejoined_and_then_serves(
    simulation, tmp_path, monkeypatch
):
    import psycopg
    import redis

    from tests.training.ray.trap import Trap

    on_demand = dict.fromkeys(("features", "refresh", "retrain"))
    spec = simulation.write(tmp_path)
    events = yaml.safe_load(spec.read_text())["events"] | {"path": "s3://twotower/events.parquet"}
    edit_spec(spec, events=events, training={"workers": 2}, schedule=on_demand)
    trap, family = Trap(tmp_path / "trap"), Family()
    for name, value in (trap.environment | family.environment).items():
        monkeypatch.setenv(name, value)

    with Stack(spec, logs=tmp_path / "logs") as stack:
        bucket = stack.folder / "buckets/twotower"
        bucket.mkdir()
        shutil.move(tmp_path / "events.parquet", bucket)
        stack.start_milvus()
        stack.start("postgres", "redis", "s3", "ray-head")
        stack.start("ray-worker", "mlflow", "airflow-database")
        stack.start("airflow", "replica-1", "api", "dag-processor", "scheduler")
        api = stack.local("http://api:8000")
        assert "Run `twotower run` first" in requests.get(f"{api}/readyz").json()["detail"]
        settings = stack.settings("scheduler")
        airflow = settings["AIRFLOW__API__BASE_URL"]
        passwords = stack.folder / "state/airflow/simple_auth_manager_passwords.json.generated"
        session = logged_in(airflow, json.loads(passwords.read_text())["admin"])
        dag = Dag(session, airflow, f"{simulation.spec.name}_retrain")
        eventually(lambda: dag.session.get(f"{dag.url}/details").ok)
        run = dag.call("POST", "/dagRuns", logical_date=None)["dag_run_id"]
        train = f"/dagRuns/{run}/taskInstances/train"

        def jobs():
            token = {"Authorization": f"Bearer {settings['RAY_AUTH_TOKEN']}"}
            found = requests.get(f"{settings['RAY_ADDRESS']}/api/jobs/", headers=token).json()
            return [job["status"] for job in sorted(found, key=lambda job: job["start_time"])]

        def try_again():
            chosen = {"dag_run_id": run, "task_ids": ["train"], "include_downstream": True}
            dag.call("POST", "/clearTaskInstances", dry_run=False, only_failed=False, **chosen)

        worker = trap.caught()
        assert family.beyond_loopback() == []
        dag.call("PATCH", train, new_state="failed")
        eventually(lambda: jobs() == ["STOPPED"] and not psutil.pid_exists(worker), 120)

        try_again()
        trap.caught()
        task = psutil.Process(dag.call("GET", train)["pid"])
        assert task in family.alive()
        os.kill(task.pid, signal.SIGKILL)
        eventually(lambda: dag.states(run)["train"] == "up_for_retry", 120)
        assert jobs() == ["STOPPED", "RUNNING"]
        try_again()
        trap.open()
        dag.succeeds(1)
        assert jobs() == ["STOPPED", "SUCCEEDED"]
        assert sorted(trap.starts()) == ["0/2 fresh", "0/2 resumed", "1/2 fresh", "1/2 resumed"]

        eventually(lambda: requests.get(f"{api}/readyz").ok, 120)
        request = sample_request(simulation.spec, simulation.dataset())
        key = {"X-API-Key": stack.variables["API_KEY"]}
        feed = requests.post(f"{api}/v1/recommend", json=request, headers=key).json()
        assert (feed["release"], feed["degraded"], feed["cold"]) == ("1", [], False)
        assert feed["items"]

        assert redis.from_url(settings["TWOTOWER_REDIS_URL"]).dbsize() > 100
        with psycopg.connect(settings["TWOTOWER_FEAST_REGISTRY"].replace("+psycopg", "")) as feast:
            assert feast.execute("SELECT * FROM feature_views").fetchall()
        repo = stack.folder / "state/features" / simulation.spec.slug
        lookup = [program("python"), "-c", LOOKUP, repo, request["user_id"]]
        assert int(subprocess.check_output(lookup, env=stack.environment("scheduler"))) > 0
        assert list(bucket.glob("mlflow/**/MLmodel"))
        left = [path for path in bucket.glob("training/**/*") if path.is_file()]
        folders = {path.relative_to(bucket).parts[1] for path in left}
        assert folders == {"events", "features", "indexes", "runs", "snapshots", "state"}
        events = {path.parent for path in left if path.is_relative_to(bucket / "training/events")}
        assert events == {bucket / "training/events" / simulation.spec.slug}
        assert not list((stack.folder / "state").glob("mlflow/*.db"))
