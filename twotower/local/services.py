"""A program that `twotower up` runs, and the commands of the API and MLflow."""

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import requests

from twotower_core.privacy import LOOPBACK
from twotower_core.settings import Settings
from twotower_serving.registry.versions import tracking_uri

PYTHON = (sys.executable, "-P", "-m")


@dataclass(frozen=True, eq=False)
class Service:
    name: str
    command: Sequence[str]
    environment: Mapping[str, str] = field(repr=False)
    log: Path
    health: str | None = None  # A URL that answers 200 once the service is up.


def address(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


def local_session() -> requests.Session:
    """For our own services, which no proxy in the environment should stand in front of."""
    session = requests.Session()
    session.trust_env = False
    return session


def api(spec_path: Path, name: str, settings: Settings, port: int) -> Service:
    command = [*PYTHON, "twotower", "serve", str(spec_path), "--port", str(port)]
    log = settings.folder("logs") / f"api-{name}.log"
    return Service(f"The API of {name}", command, os.environ, log, f"{address(port)}/healthz")


def mlflow(settings: Settings, port: int) -> Service:
    """A server over the same database that the steps and the API use directly."""
    command = [*PYTHON, "mlflow", "server", "--host", LOOPBACK, "--port", str(port)]
    environment = os.environ | {
        "MLFLOW_BACKEND_STORE_URI": tracking_uri(settings),
        "MLFLOW_ARTIFACTS_DESTINATION": str(settings.folder("mlflow", "artifacts")),
        "MLFLOW_WORKERS": "1",
    }
    log = settings.folder("logs") / "mlflow.log"
    return Service("MLflow", command, environment, log, f"{address(port)}/health")
