"""The Airflow that `twotower up` runs."""

import json
import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib.resources import files
from pathlib import Path
from typing import Any

import requests

from twotower.local import scheduler
from twotower.local.retention import KEEP_DAYS, days_to_keep
from twotower.local.services import PYTHON, Service, address, local_session
from twotower_core.privacy import LOOPBACK, PRIVATE_AIRFLOW
from twotower_core.settings import Settings


@dataclass(frozen=True)
class Airflow:
    """An Airflow of our own in the home. It ignores the variables of any other Airflow."""

    settings: Settings
    port: int
    spec_paths: Sequence[Path]
    mlflow_uis: Sequence[str]
    keep_days: int = field(default_factory=lambda: days_to_keep() or 30)  # Of logs and runs.

    def install(self) -> Service:
        """Lay out Airflow's home. Returns the program that creates or upgrades its database."""
        self._home.chmod(0o700)  # Airflow leaves its password file open to all.
        dags = self.settings.folder("airflow", "dags")
        shutil.copy(str(files("twotower_dags") / "twotower_specs.py"), dags)
        return self._service("db", "migrate")

    def services(self) -> list[Service]:
        return [
            self._service("api-server", health=f"{address(self.port)}/api/v2/version"),
            self._service("dag-processor"),
            self._service("scheduler", "--skip-serve-logs"),
        ]

    @property
    def login(self) -> tuple[str, str]:
        """Known once the API server is up."""
        passwords = self._home / "simple_auth_manager_passwords.json.generated"
        return "admin", json.loads(passwords.read_text())["admin"]

    def dag_url(self, dag: str) -> str:
        return f"{address(self.port)}/api/v2/dags/{dag}"

    @cached_property
    def session(self) -> requests.Session:
        """A logged-in client of the REST API."""
        session = local_session()
        user, password = self.login
        login = {"username": user, "password": password}
        reply = session.post(f"{address(self.port)}/auth/token", json=login, timeout=60)
        reply.raise_for_status()
        session.headers["Authorization"] = f"Bearer {reply.json()['access_token']}"
        return session

    def ensure_run(self, dag: str) -> str:
        """The id of a run of the DAG that has not ended; a new one if need be."""
        if runs := self._call("GET", dag, "?state=queued&state=running")["dag_runs"]:
            return str(runs[0]["dag_run_id"])
        return str(self._call("POST", dag, "", {"logical_date": None})["dag_run_id"])

    def outcome(self, dag: str, run_id: str) -> tuple[str, str]:
        """A run's state, and its note."""
        run = self._call("GET", dag, f"/{run_id}")
        return run["state"], run["note"] or ""

    def _call(self, method: str, dag: str, tail: str, body: Any = None) -> Any:
        url = f"{self.dag_url(dag)}/dagRuns{tail}"
        reply = self.session.request(method, url, json=body, timeout=60)
        reply.raise_for_status()
        return reply.json()

    @property
    def _home(self) -> Path:
        return self.settings.folder("airflow")

    def _service(self, *arguments: str, health: str | None = None) -> Service:
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("AIRFLOW_")}
        database = self.settings.airflow_database or f"sqlite:///{self._home / 'airflow.db'}"
        environment = {
            **inherited,
            **PRIVATE_AIRFLOW,
            "AIRFLOW_HOME": str(self._home),
            "AIRFLOW__API__PORT": str(self.port),
            "AIRFLOW__API__BASE_URL": address(self.port),
            "AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION": "false",
            "AIRFLOW__CORE__DAGS_FOLDER": str(self._home / "dags"),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
            "AIRFLOW__CORE__PARALLELISM": "4",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database,
            # A task that Ctrl-C cut short starts again soon after the next `up`.
            "AIRFLOW__SCHEDULER__ORPHANED_TASKS_CHECK_INTERVAL": "30",
            # Tasks log through the scheduler. The others would only fill the disk.
            "AIRFLOW__LOGGING__LOGGING_LEVEL": "INFO" if "scheduler" in arguments else "WARNING",
            "NO_PROXY": ",".join(filter(None, [os.environ.get("NO_PROXY"), LOOPBACK])),
            KEEP_DAYS: str(self.keep_days),
            "TWOTOWER_SPECS": os.pathsep.join(map(str, self.spec_paths)),
            "TWOTOWER_MLFLOW_UI": ",".join(self.mlflow_uis),
        }
        log = self.settings.folder("logs") / f"airflow-{arguments[0]}.log"
        command = [*PYTHON, "airflow", *arguments]
        if arguments[0] == "scheduler":
            command = [*PYTHON, scheduler.__name__, *arguments[1:]]
        return Service(f"Airflow's {arguments[0]}", command, environment, log, health)
