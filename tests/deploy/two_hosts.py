"""Ray on two hosts, which are network namespaces joined by a veth pair, with no route out.

Run this module as the root of new user and network namespaces, with a folder to work in. The
nodes cannot see the project or its home: they share S3, Redis and MLflow with it, and nothing else.
"""

import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil
import pytest
import requests

from tests.features.store.exports import Exports, in_small_pieces
from tests.features.store.operations import DAY, USERS, History
from tests.processes import edit_spec
from tests.services import eventually, program
from twotower import Project
from twotower.pipeline.shard_execution import event_store
from twotower.simulator import simulate
from twotower_core.privacy import private_ray
from twotower_core.runtime.child_process import ask_to_stop, child_process
from twotower_core.settings import Settings

HEAD, OTHER = "10.77.0.1", "10.77.0.2"
RAY = f"http://{HEAD}:8265"


class Hosts(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self.folder, self.project = folder, folder / "project"
        for name in ("project", "user", "s3/bucket", "redis"):
            (folder / name).mkdir(parents=True)
        os.environ.update(private_ray(folder / "user"))
        for loopback_only in ("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "GLOO_SOCKET_IFNAME"):
            del os.environ[loopback_only]
        login = {
            "ACCESS_KEY_ID": "key",
            "SECRET_ACCESS_KEY": "secret",
            "DEFAULT_REGION": "eu-west-1",
        }
        s3 = login | {"EC2_METADATA_DISABLED": "true", "ENDPOINT_URL": f"http://{HEAD}:9000"}
        os.environ.update(
            {f"AWS_{name}": value for name, value in s3.items()}, NO_PROXY="*", no_proxy="*"
        )

    def connect(self):
        waiting = subprocess.Popen(
            ["unshare", "--net", "sh", "-c", "echo; exec cat"], stdin=-1, stdout=-1
        )
        self.enter_context(waiting).stdout.readline()
        self.on_other = ["nsenter", "--target", str(waiting.pid), "--net"]
        ip = program("ip")
        subprocess.run(
            [ip, *f"link add here type veth peer name there netns {waiting.pid}".split()],
            check=True,
        )
        for where, link, address in (([], "here", HEAD), (self.on_other, "there", OTHER)):
            for command in (
                "link set lo up",
                f"address add {address}/24 dev {link}",
                f"link set {link} up",
            ):
                subprocess.run([*where, ip, *command.split()], check=True)

    def start(self, name, command, **variables):
        log = self.folder / f"{name}.log"
        return self.enter_context(
            child_process(list(map(str, command)), os.environ | variables, log)
        )

    def start_node(self, address, *options):
        ray = [
            program("ray"),
            "start",
            "--block",
            "--num-cpus=1",
            "--object-store-memory=100000000",
        ]
        ray += [f"--node-ip-address={address}", *options]
        hidden = f"mount -t tmpfs none {shlex.quote(str(self.project))} && exec {shlex.join(ray)}"
        command = [
            *(self.on_other if address == OTHER else []),
            "unshare",
            "--mount",
            "sh",
            "-c",
            hidden,
        ]
        return self.start(
            address, command, RAY_TMPDIR=str(self.folder / address[-1]), RAY_ADDRESS=""
        )

    def start_services(self):
        folder = self.folder
        self.start(
            "s3",
            [
                program("rclone"),
                "serve",
                "s3",
                folder / "s3",
                "--auth-key",
                "key,secret",
                "--addr",
                f"{HEAD}:9000",
            ],
        )
        self.start(
            "redis", [program("redis-server"), "--bind", "127.0.0.1", "--dir", folder / "redis"]
        )
        self.start(
            "mlflow",
            [
                program("mlflow"),
                "server",
                "--workers",
                1,
                "--backend-store-uri",
                f"sqlite:///{folder}/mlflow.db",
                "--artifacts-destination",
                folder / "artifacts",
            ],
        )
        self.start_node(HEAD, "--head", "--port=6380", f"--dashboard-host={HEAD}")
        for address in ((HEAD, 9000), (HEAD, 8265)):
            eventually(lambda address=address: is_listening(address), 120)
        self.start_other_node()
        eventually(lambda: is_listening(("127.0.0.1", 5000)), 120)

    def start_other_node(self):
        self.other = self.start_node(OTHER, f"--address={HEAD}:6380")
        eventually(
            lambda: any(
                each["node_ip"] == OTHER and each["state"] == "ALIVE" for each in listed("nodes")
            ),
            120,
        )

    def kill_other_node(self):
        for process in psutil.Process(self.other.pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        ask_to_stop(self.other)


def is_listening(address):
    with socket.socket() as client:
        return client.connect_ex(address) == 0


def listed(kind):
    """Ray's nodes, tasks or actors."""
    token = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    reply = requests.get(f"{RAY}/api/v0/{kind}", {"limit": 10_000}, headers=token).json()
    return reply["data"]["result"]["result"] if reply["result"] else []


def hosts_of(records):
    addresses = {node["node_id"]: node["node_ip"] for node in listed("nodes")}
    return {addresses[each["node_id"]] for each in records if each["node_id"]}


def shard_tasks(**having):
    tasks = (each for each in listed("tasks") if each["name"] == "_call")
    return [each for each in tasks if having.items() <= each.items()]


def hourly_runs_match_a_full_build(hosts):
    settings = Settings(
        home=hosts.project / "hourly/home", ray_address=RAY, storage_uri="s3://bucket/hourly"
    )
    exports = Exports(hosts.project / "hourly", settings)
    exports.executor = event_store(exports.spec, settings).executor
    first = [
        (user, item, seconds, "order", 48)
        for user in USERS
        for item in "ab"
        for seconds in (10, DAY)
    ]
    history = History(exports, first)
    history.run()
    history.append("q", [(user, "c", 20, "click", 49) for user in USERS[::2]])
    history.cut("p", 3)
    history.replay("q", "r")
    history.catalogue(set("bc"))
    history.retract(9)
    history.erase(USERS[5])
    history.kill(3)
    history.assert_as_if_built_at_once()
    assert shard_tasks(state="FINISHED")


def a_retrain_outlives_a_node(hosts):
    simulation = simulate(
        events=4000, users=200, items=100, cities=2, days=60, end=datetime(2025, 6, 1, tzinfo=UTC)
    )
    spec = edit_spec(simulation.write(hosts.project / "retrain"), training={"workers": 2})
    os.environ.update(
        RAY_ADDRESS=RAY,
        TWOTOWER_STORAGE_URI="s3://bucket/retrain",
        TWOTOWER_REDIS_URL="redis://127.0.0.1",
        MLFLOW_TRACKING_URI="http://127.0.0.1:5000",
    )

    def at_work():
        own = psutil.Process(hosts.other.pid).children(recursive=True)
        with suppress(psutil.Error):
            return any(
                each.cmdline()[:1] == ["ray::_call"] for each in own if each.status() != "zombie"
            )

    def kill_midway():
        while not at_work():
            time.sleep(0.02)
        hosts.kill_other_node()
        hosts.start_other_node()

    threading.Thread(target=kill_midway, daemon=True).start()
    project = Project(spec)
    run = project.run()
    assert (run.record.verdict.outcome, run.record.data.events) == ("promote", 4000)
    assert [node["node_ip"] for node in listed("nodes") if node["state"] == "DEAD"] == [OTHER]
    assert any(task["attempt_number"] for task in shard_tasks(state="FINISHED"))
    assert hosts_of(shard_tasks(state="FINISHED")) == {HEAD, OTHER}
    workers = [actor for actor in listed("actors") if actor["class_name"] == "RayTrainWorker"]
    assert hosts_of(workers) == {HEAD, OTHER}
    assert run.record.evaluation.mean("challenger", "recall@10") > run.record.evaluation.mean(
        "popular nearby", "recall@10"
    )
    assert not [name for name in run.store.storage.names() if "/" in name]


if __name__ == "__main__":
    with Hosts(Path(sys.argv[1])) as hosts, pytest.MonkeyPatch.context() as patches:
        hosts.connect()
        hosts.start_services()
        in_small_pieces(patches, shard=9, sample=100)
        hourly_runs_match_a_full_build(hosts)
        in_small_pieces(patches, shard=1000, sample=4000, chunk=1500)
        a_retrain_outlives_a_node(hosts)
