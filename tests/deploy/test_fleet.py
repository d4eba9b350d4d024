"""The Compose file's replicas, feature server and proxy on real services, with no shared home."""

import json
import os
import re
import subprocess
from contextlib import closing, contextmanager
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest import mock

import polars as pl
import pytest
import requests

from tests.deploy.compose import Stack
from tests.deploy.load import Load
from tests.deploy.oracle import Oracle
from tests.processes import edit_spec, stalled
from tests.services import ROOT, eventually, program
from tests.twotower.conftest import EARLY
from twotower import Project
from twotower_core.data.market import Market

pytestmark = pytest.mark.slow

SERVERS = {"replica-1": 8011, "replica-2": 8012, "api": 8000}


class Fleet:
    """The stack, the exports that its pipeline is given in turn, and clients."""

    def __init__(self, stack, spec, simulation):
        self.stack, self.spec = stack, spec
        events, items = simulation.events, simulation.items
        halved = items.with_columns(pl.col("is_active") & (pl.int_range(pl.len()) % 2 == 0))
        self.exports = {
            "early": replace(simulation, events=events.filter(pl.col("created_at") < EARLY)),
            "whole": simulation,
            "halved": replace(simulation, items=halved),
        }
        users = events.group_by("customer_id").agg(pl.len(), pl.max("created_at"))
        quiet = users.filter(pl.col("created_at") < EARLY).sort("len", "customer_id")
        markets = {name: Market(each.spec, each.dataset()) for name, each in self.exports.items()}
        self.oracle = Oracle(markets, quiet["customer_id"][-4:])
        urls = {name: stack.local(f"http://{name}:{port}") for name, port in SERVERS.items()}
        self.load = Load(urls, stack.variables["API_KEY"], self.oracle.bodies, items["store_id"])

    def export(self, name):
        for table in ("events", "items"):
            getattr(self.exports[name], table).write_parquet(
                self.spec.with_name(f"{table}.parquet")
            )

    @contextmanager
    def project(self):
        """The project as a task of Airflow's has it, but in an empty home that is then lost."""
        from s3fs import S3FileSystem

        with TemporaryDirectory(dir=self.spec.parent) as home:
            settings = self.stack.settings("feature-server") | {"TWOTOWER_HOME": home}
            with mock.patch.dict(os.environ, settings):
                S3FileSystem.clear_instance_cache()
                yield Project(self.spec)
                S3FileSystem.clear_instance_cache()

    def retrain(self, version):
        with self.project() as project:
            project.run(local=True)
            assert project.registry.resolve("champion") == version
            self.oracle.add(version, project.registry.load(version))

    def refresh(self):
        with self.project() as project:
            project.refresh(local=True, accept_changes=True)

    def serves(self, version, export, degraded=frozenset(), search="milvus"):
        """Wait until each living server has so answered every question in a row.

        Without `degraded`, each must also use that search, and have acknowledged another event.
        """
        load, questions = self.load, len(self.oracle.bodies)
        marks = {name: (len(load.answers[name]), len(load.acknowledged[name])) for name in SERVERS}

        def settled(server):
            assert load.failures == []
            answered, acknowledged = marks[server]
            latest = load.answers[server][answered:][-questions:]
            return (
                len(latest) == questions
                and {answer["release"] for _, answer in latest} == {version}
                and {fault for _, answer in latest for fault in answer["degraded"]} == degraded
                and all(export in self.oracle.exports_behind(*each) for each in latest)
                and (degraded or self.readiness(server).json()["search"] == search)
                and (degraded or len(load.acknowledged[server]) > acknowledged)
            )

        for server in SERVERS.keys() - load.dead:
            eventually(lambda server=server: settled(server), 120)

    def kill(self, replica):
        """Kill a replica and lose its home. The proxy may fail the read that it had in hand."""
        load = self.load
        load.dead |= {replica, "api"}
        self.stack.destroy(replica)
        answered = len(load.answers["api"])
        eventually(lambda: len(load.answers["api"]) > answered, 120)
        load.dead.remove("api")

    def readiness(self, server):
        return requests.get(f"{self.load.servers[server]}/readyz")

    def wait_until_ready(self, server):
        self.stack.wait_for(server)
        eventually(lambda: self.readiness(server).ok, 120)

    @contextmanager
    def making_nothing(self):
        """A block in which no collection comes or goes, and only the served log is written."""
        from pymilvus import MilvusClient

        def made():
            files = [path for path in self.bucket.rglob("*") if "served" not in path.parts]
            milvus = self.stack.milvus
            with closing(MilvusClient(milvus.uri, token=milvus.token, dedicated=True)) as client:
                collections = set(client.list_collections())
            return collections, {path: path.stat().st_mtime_ns for path in files if path.is_file()}

        before = made()
        assert all(before)
        yield
        assert made() == before

    @property
    def bucket(self):
        return self.stack.folder / "buckets/twotower"


@pytest.fixture(scope="module")
def fleet(simulation, training_once, tmp_path_factory):
    """Version 1 is live. The servers were started before it was, as `docker compose up` does."""
    folder = tmp_path_factory.mktemp("fleet")
    spec = edit_spec(simulation.write(folder), gate={"min_sessions": 100}, serving={"log": True})
    with Stack(spec, logs=folder / "logs") as stack, training_once():
        stack.start_milvus()
        stack.start("postgres", "redis", "s3")
        stack.start("mlflow")
        stack.launch(*SERVERS, "feature-server")
        fleet = Fleet(stack, spec, simulation)
        fleet.export("early")
        fleet.retrain("1")
        for server in SERVERS:
            fleet.wait_until_ready(server)
        yield fleet


def promote_by_hand(fleet):
    """Register another model and move the alias with MLflow alone, so that it has no index."""
    from mlflow import MlflowClient

    with fleet.project() as project:
        mlflow, name = MlflowClient(), project.spec.name
        model = fleet.spec.with_name("model")
        twin = project.registry.load_scored("1")
        twin.save(model / "artifacts/release")
        version = project.registry.register(
            "by hand", model, model / "artifacts/release", {}
        ).number
        fleet.oracle.add(version, twin)
        with fleet.making_nothing():
            mlflow.set_registered_model_alias(name, "champion", version)
            fleet.serves(version, "halved", search="memory")


def test_replicas_answer_rightly_and_lose_no_event_through_every_change_and_fault(fleet):
    stack, load, oracle = fleet.stack, fleet.load, fleet.oracle
    with load.running():
        fleet.serves("1", "early")

        fleet.export("whole")
        fleet.retrain("2")
        fleet.serves("2", "whole")

        fleet.export("halved")
        fleet.refresh()
        fleet.serves("2", "halved")

        promote_by_hand(fleet)
        fleet.export("whole")
        fleet.refresh()
        fleet.serves("3", "whole")

        fleet.kill("replica-1")
        with fleet.project() as project:
            assert project.rollback() == "2"
        fleet.serves("2", "whole")

        with fleet.making_nothing():
            stack.launch("replica-1")
            fleet.wait_until_ready("replica-1")
            load.dead.clear()
            fleet.serves("2", "whole")

            for fault, pid in {
                "features": stack.pid("redis"),
                "mlflow": stack.pid("mlflow"),
                "milvus": stack.milvus.process.pid,
            }.items():
                with stalled(pid):
                    fleet.serves("2", "whole", {fault})
                fleet.serves("2", "whole")

    assert load.failures == []
    answers = [each for answers in load.answers.values() for each in answers]
    assert [each for each in answers if not oracle.exports_behind(*each)] == []
    assert load.lost_events("replica-1") == load.lost_events("replica-2") == []
    eventually(lambda: list(fleet.bucket.glob("training/served/**/*.parquet")), 60)

    # The checks can fail: no answer passes for another release's, and no event for one not sent.
    filled = [(question, answer) for question, answer in answers if answer["items"]]
    assert len(filled) > 0.9 * len(answers)
    for question, answer in filled:
        for other in {"1", "2", "3"} - {answer["release"]}:
            assert not oracle.exports_behind(question, answer | {"release": other})
    load.acknowledged["api"].append(("nobody", "s001"))
    assert load.lost_events("api") == [("nobody", "s001")]


def test_the_feature_server_gives_lookups_to_the_keys_holder_and_nothing_else(fleet, simulation):
    stack, key = fleet.stack, fleet.stack.variables["API_KEY"]
    stack.wait_for("feature-server")
    (example,) = re.findall(
        r"```bash\n(.*?curl .*?)```", (ROOT / "docs/compose.md").read_text(), re.S
    )
    (stack.folder / ".env").write_text(f"API_KEY={key}\n")

    def look_up():
        shell = [program("bash"), "-ec", stack.local(example)]
        reply = subprocess.check_output(shell, cwd=stack.folder, env=stack.environment("api"))
        return json.loads(reply)

    eventually(lambda: "results" in look_up(), 120)  # Feast reads its registry once a minute.
    reply = look_up()
    found = dict(zip(reply["metadata"]["feature_names"], reply["results"], strict=True))
    events = pl.read_parquet(fleet.spec.with_name("events.parquet")).filter(customer_id="u002")
    assert found["event_count"]["values"] == [len(events), None]
    assert found["plan"]["values"][0] == simulation.users.filter(customer_id="u002")["plan"].item()

    def status(route, headers, body):
        url = stack.local(f"http://api:6566/{route}")
        return requests.post(url, json=body, headers=headers).status_code

    lookup = {"features": ["user_embedding:vector"], "entities": {"user_id": ["u002"]}}
    assert status("get-online-features", {"X-API-Key": key}, lookup) == 200
    for wrong in ({}, {"X-API-Key": ""}, {"X-API-Key": key[:-1]}, {"Authorization": "Bearer no"}):
        assert status("get-online-features", wrong, lookup) == 401
    write = {"feature_view_name": "user_profile", "df": {"user_id": ["u002"], "plan": ["forged"]}}
    for route in ("write-to-online-store", "push", "materialize", "materialize-incremental"):
        assert status(route, {"X-API-Key": key}, write) == 403
    assert look_up() == reply


def test_the_etcd_in_milvus_compacts(fleet):
    assert (
        '"auto-compaction-mode":"revision"'
        in (fleet.stack.folder / "milvus/logs/milvus-stderr.log").read_text()
    )
