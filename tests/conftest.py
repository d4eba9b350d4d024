"""A small simulated market, a model trained on it, and a home in which that market is live."""

import os
import shutil
import sys
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.trainings import trainings_kept_in
from twotower.cli import main
from twotower_core.data.market import Market
from twotower_core.runtime.garbage import collect_rarely
from twotower_core.settings import Settings
from twotower_core.spec import Spec

END = datetime(2025, 6, 1, tzinfo=UTC)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=40,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# The tests must never touch the home or the services of whoever runs them.
for name in list(os.environ):
    ours = name.startswith("TWOTOWER_") and name != "TWOTOWER_REQUIRE_SERVICES"
    if ours or name in ("MLFLOW_TRACKING_URI", "RAY_ADDRESS"):
        del os.environ[name]

# Most of what the tests' processes do is importing, and they already have the cores busy.
collect_rarely()
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")])
)
os.environ.setdefault("OMP_NUM_THREADS", "1")

# Workers take whole files in this order, so that none is left alone with a long one at the end.
LONGEST_FIRST = [
    "test_fleet.py",
    "test_two_hosts.py",
    "test_up.py",
    "test_real_services.py",
    "test_random_operations.py",
    "test_ray.py",
    "test_lifecycle.py",
    "test_spec_edits.py",
    "test_promote_and_rollback.py",
    "test_faults.py",
    "test_examples.py",
    "test_wheel.py",
]


def pytest_collection_modifyitems(items):
    places = {name: place for place, name in enumerate(LONGEST_FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(places)))


@dataclass(frozen=True)
class Home:
    """A spec with its tables, and the default home beside it."""

    path: Path

    @property
    def spec(self):
        return Spec.load(self.path)

    @property
    def settings(self):
        return Settings.from_environment(self.spec)


@pytest.fixture(scope="session")
def simulation():
    from twotower.simulator import simulate

    return simulate(events=6000, users=200, items=150, cities=2, days=60, end=END)


@pytest.fixture(scope="session")
def market(simulation):
    return Market(simulation.spec, simulation.dataset())


@pytest.fixture(scope="session")
def training_once(tmp_path_factory):
    """Gives a block in which examples that any test has trained on are not trained on again."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    return partial(trainings_kept_in, shared / "trainings")


@pytest.fixture(scope="session")
def trained_model(market, training_once):
    from twotower_training.evaluation.splitting import default_split
    from twotower_training.loop import fit

    with training_once():
        return fit(market, default_split(market))


@pytest.fixture(scope="session")
def release(trained_model):
    return trained_model.final


@pytest.fixture(scope="session")
def live(simulation, training_once, tmp_path_factory):
    from twotower import Project

    home = Home(simulation.write(tmp_path_factory.mktemp("live")))
    with training_once():
        Project(home.path).run(local=True)
    return home


@pytest.fixture
def own_home(live, tmp_path):
    return Home(shutil.copytree(live.path.parent, tmp_path / "own") / live.path.name)


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command in this process, and give its exit status, output and messages."""
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["twotower", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
