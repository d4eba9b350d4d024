"""`twotower up`: Airflow, MLflow, Milvus and the API together on loopback, until Ctrl-C."""

import signal
import socket
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import requests

from twotower.local import services
from twotower.local.airflow import Airflow
from twotower.local.retention import rotate_logs
from twotower.local.services import address
from twotower.local.supervisor import Supervisor
from twotower_core.errors import InputError
from twotower_core.privacy import LOOPBACK
from twotower_core.runtime.locks import try_lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_serving.index.milvus import lite
from twotower_serving.registry.versions import CHAMPION, Registry


@dataclass(frozen=True)
class _Project:
    path: Path
    spec: Spec
    settings: Settings
    port: int

    @property
    def retrain(self) -> str:
        return f"{self.spec.name}_retrain"

    def champion(self) -> str | None:
        return Registry(self.spec, self.settings).resolve(CHAMPION)


def up(
    spec_paths: Sequence[Path],
    *,
    port: int = 8000,
    airflow_port: int = 8080,
    mlflow_port: int = 5000,
) -> None:
    """Run the services for some specs until interrupted.

    Each further spec is served on the next port, and each further home has the next MLflow port.
    A spec with no champion gets its first retrain at once.
    """
    projects = _load(spec_paths, port)
    first = projects[0].settings
    homes = list(dict.fromkeys(project.settings for project in projects))
    mlflow_is_elsewhere = (first.mlflow_uri or "").startswith("http")
    mlflow_ports = {} if mlflow_is_elsewhere else {h: mlflow_port + i for i, h in enumerate(homes)}
    _check_ports(
        {
            "--port": [project.port for project in projects],
            "--airflow-port": [airflow_port],
            "--mlflow-port": list(mlflow_ports.values()),
        }
    )
    uis = [address(mlflow_ports[project.settings]) for project in projects if mlflow_ports]
    airflow = Airflow(first, airflow_port, [project.path for project in projects], uis)

    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, signal.default_int_handler)
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if not (ownership := try_lock(first.folder("airflow") / "up.lock")):
            raise InputError(f"`twotower up` is already running in {first.home}.")
        stack.enter_context(ownership)
        _say("Starting Airflow, MLflow, Milvus and the API...")
        for home in homes:
            stack.enter_context(lite.connect(home))
        supervisor = stack.enter_context(Supervisor(_say))
        stack.callback(_say, "Stopping...")

        untrained = [project for project in projects if not project.champion()]
        for project in projects:
            supervisor.start(
                services.api(project.path, project.spec.name, project.settings, project.port)
            )
        for home, number in mlflow_ports.items():
            supervisor.start(services.mlflow(home, number))
        _start_airflow(airflow, supervisor, projects)
        first_runs = [(project, airflow.ensure_run(project.retrain)) for project in untrained]
        _announce(airflow, uis, projects, untrained)
        while True:
            supervisor.watch(2)
            for home in homes:
                rotate_logs(home.folder("logs"))
            first_runs = [run for run in first_runs if not _has_ended(airflow, *run)]


def _load(paths: Sequence[Path], port: int) -> list[_Project]:
    projects: dict[str, _Project] = {}
    for path in paths:
        spec = Spec.load(path)
        if spec.name in projects:
            raise InputError(
                f"{projects[spec.name].path} and {path} are both named `{spec.name}`. Rename one."
            )
        settings = Settings.from_environment(spec)
        projects[spec.name] = _Project(path.absolute(), spec, settings, port + len(projects))
    return list(projects.values())


def _check_ports(ports: Mapping[str, Sequence[int]]) -> None:
    with ExitStack() as held:  # Holding them all also finds two options that name one port.
        for option, numbers in ports.items():
            for number in numbers:
                try:
                    held.enter_context(socket.create_server((LOOPBACK, number)))
                except OSError, OverflowError:
                    raise InputError(
                        f"Port {number} is taken or not allowed. Choose another with {option}."
                    ) from None


def _start_airflow(airflow: Airflow, supervisor: Supervisor, projects: Sequence[_Project]) -> None:
    supervisor.run(airflow.install())
    api_server, dag_processor, scheduler = airflow.services()
    supervisor.start(api_server)
    supervisor.start(dag_processor)
    supervisor.wait_until_healthy()
    supervisor.start(scheduler)  # Last, since a task fails if it cannot reach the API server.
    for project in projects:
        parsed = f"{airflow.dag_url(project.retrain)}/details"
        supervisor.wait_for(parsed, airflow.session, dag_processor)


def _has_ended(airflow: Airflow, project: _Project, run_id: str) -> bool:
    """Whether a spec's first retrain is over; and if so, say how it went."""
    try:
        state, note = airflow.outcome(project.retrain, run_id)
    except requests.RequestException:
        return False
    if state not in ("success", "failed"):
        return False
    if version := project.champion():
        _say(f"Version {version} of {project.spec.name} is live at {address(project.port)}")
    else:
        page = f"{address(airflow.port)}/dags/{project.retrain}"
        _say(f"{project.spec.name} still has no model. {note or f'Its tasks say why: {page}'}")
    return True


def _announce(
    airflow: Airflow,
    uis: Sequence[str],
    projects: Sequence[_Project],
    untrained: Sequence[_Project],
) -> None:
    user, password = airflow.login
    _say(f"\n  Airflow  {address(airflow.port)}  (log in as {user}, password {password})")
    for ui in dict.fromkeys(uis or ["the server in MLFLOW_TRACKING_URI"]):
        _say(f"  MLflow   {ui}")
    for project in projects:
        _say(f"  API      {address(project.port)}  ({project.spec.name})")
    _say(f"  Logs     {airflow.settings.folder('logs')}\n")
    for project in untrained:
        _say(
            f"{project.spec.name} has no model yet, so its first one is training now. Follow it at"
        )
        _say(f"  {address(airflow.port)}/dags/{project.retrain}")
    _say("Running. Press Ctrl-C to stop.")


def _say(line: str) -> None:
    print(line, flush=True)
