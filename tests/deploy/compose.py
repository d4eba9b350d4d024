"""The services of docker-compose.yml, run as processes on loopback.

Commands, variables and health checks are read from that file, so the tests cannot drift from it.
Only host names, ports and folders are replaced, and Milvus, which is an older server.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml

from tests.milvus import MilvusServer, milvus_server
from tests.postgres import postgres_command
from tests.services import PATH, ROOT, eventually, free_ports, program
from twotower_core.privacy import private_ray
from twotower_core.runtime.child_process import ask_to_stop, child_process

SERVICES = yaml.safe_load((ROOT / "docker-compose.yml").read_text())["services"]
PORTS = (5000, 5432, 6379, 6380, 6566, 8000, 8011, 8012, 8080, 8265, 9000, 19530)

# `ray start` will not join a cluster that is confined to loopback, so this does what it would.
SECOND_RAY_NODE = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams
params = RayParams(gcs_address=sys.argv[1], num_cpus=1, dashboard_agent_listen_port=0)
Node(params, spawn_reaper=False)
signal.pause()
"""


class Stack(ExitStack):
    def __init__(self, spec_path, logs):
        super().__init__()
        self.logs = logs
        # A short path for Ray's sockets, which PostgreSQL's own user can also enter.
        self.folder = Path(self.enter_context(TemporaryDirectory(prefix="stack-", dir="/tmp")))
        self.folder.chmod(0o711)
        for name in ("buckets", "dags", "deploy", "home", "sockets", "state"):
            (self.folder / name).mkdir()
        shutil.copy(ROOT / "dags/twotower_dags/twotower_specs.py", self.folder / "dags")
        made = subprocess.check_output([ROOT / "deploy/make-env", spec_path], text=True)
        self.variables = dict(re.findall(r"^(\w+)='?(.*?)'?$", made, re.MULTILINE))
        self.variables["MILVUS_PASSWORD"] = MilvusServer.token.partition(":")[2]  # It is fixed.
        self.ports = dict(zip(PORTS, free_ports(len(PORTS)), strict=True))
        self.keepers = {}
        proxy = self.local((ROOT / "deploy/haproxy.cfg").read_text())
        (self.folder / "deploy/haproxy.cfg").write_text(proxy)
        foreign = ("AIRFLOW", "AWS_", "RCLONE_")
        self._inherited = (
            {name: value for name, value in os.environ.items() if not name.startswith(foreign)}
            | private_ray(self.folder / "home")
            | {"PATH": PATH, "RAY_TMPDIR": str(self.folder), "NO_PROXY": "127.0.0.1"}
            | {"AIRFLOW__LOGGING__BASE_LOG_FOLDER": str(logs)}
        )

    def local(self, text):
        """A piece of the compose file, as it reads on this machine."""
        hosts = "|".join(SERVICES)
        text = re.sub(rf"\b({hosts})(?=:\d)|^ray-head$|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"\b\d{4,5}\b", lambda port: str(self.ports.get(int(port[0]), port[0])), text)
        text = re.sub(
            r"(?<![\w/])(?=/(buckets|dags|deploy|sockets|state)\b)", str(self.folder), text
        )
        text = re.sub(r"^/project", "${PROJECT:?}", text)
        text = re.sub(r"\$\{(\w+):\?[^}]*\}", lambda name: self.variables[name[1]], text)
        return text.replace("$$", "$")

    def settings(self, service):
        """A service's variables. What they name in its container's own files is apart from all."""
        own = str(self.folder / "containers" / service)
        return {
            name: self.local(value).replace("/home/twotower", own)
            for name, value in SERVICES[service]["environment"].items()
        }

    def environment(self, service):
        return self._inherited | self.settings(service)

    def log(self, service):
        return self.logs / f"{service}.log"

    def start(self, *services):
        """Start services side by side, and wait until each is healthy or has done its job."""
        self.launch(*services)
        self.wait_for(*services)

    def launch(self, *services):
        for service in services:
            running = child_process(
                self._command(service), self.environment(service), self.log(service)
            )
            self.keepers[service] = self.enter_context(running)
            self.callback(lambda: [ask_to_stop(keeper) for keeper in self.keepers.values()])

    def wait_for(self, *services):
        for service in services:
            eventually(lambda service=service: self._ready(service))
        if "postgres" in services:
            psql = [program("psql"), "-h", "127.0.0.1", "-p", self.local("5432"), "-U", "postgres"]
            login = {"PGPASSWORD": self.variables["POSTGRES_PASSWORD"]}
            subprocess.run([*psql, "-qf", ROOT / "deploy/databases.sql"], env=login, check=True)

    def start_milvus(self):
        self.milvus = self.enter_context(milvus_server(self.folder / "milvus", self.ports[19530]))

    def pid(self, service):
        (process,) = psutil.Process(self.keepers[service].pid).children()
        return process.pid

    def destroy(self, service):
        """Kill a service, and remove its container's own files."""
        os.kill(self.pid(service), signal.SIGKILL)
        self.keepers[service].wait()
        shutil.rmtree(self.folder / "containers" / service)

    def _command(self, service):
        name, *arguments = SERVICES[service]["command"]
        arguments = [self.local(argument) for argument in arguments]
        if service == "ray-worker":
            return [sys.executable, "-c", SECOND_RAY_NODE, self.local("ray-head:6380")]
        if service == "postgres":
            return [
                *postgres_command(self.folder / "postgres", self.variables["POSTGRES_PASSWORD"]),
                *arguments,
            ]
        if service == "redis":
            arguments += ["--dir", self.folder]
        return [program(name), *arguments]

    def _ready(self, service):
        status = self.keepers[service].poll()
        if "healthcheck" not in SERVICES[service] and status in (None, 0):
            return status == 0
        assert status is None, self.log(service).read_text()
        name, *arguments = SERVICES[service]["healthcheck"]["test"][1:]
        check = [program(name), *map(self.local, arguments)]
        began = time.monotonic()
        failed = subprocess.run(
            check, env=self.environment(service), capture_output=True
        ).returncode
        if failed:  # Some checks take seconds of CPU, which the service needs in order to start.
            time.sleep(time.monotonic() - began)
        return not failed
