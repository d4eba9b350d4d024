import os

import pytest

from tests.services import eventually
from twotower.local import supervisor
from twotower.local.services import Service
from twotower_core.errors import TwotowerError


@pytest.fixture
def flaky(tmp_path):
    return Service("Flaky", ["sh", "-c", "echo started; exit 1"], os.environ, tmp_path / "log")


def test_a_service_that_dies_at_once_is_reported_with_its_log(flaky):
    with supervisor.Supervisor(print) as services:
        services.start(flaky)
        with pytest.raises(TwotowerError, match=f"Flaky stopped. Its log is {flaky.log}"):
            eventually(lambda: services.watch(0), 60)


def test_a_service_that_dies_later_is_started_again(flaky, monkeypatch):
    monkeypatch.setattr(supervisor, "SETTLED_SECONDS", 0)
    said = []
    with supervisor.Supervisor(said.append) as services:
        services.start(flaky)
        eventually(lambda: services.watch(0) or flaky.log.read_text().count("started") > 1, 60)
    assert "starting again" in said[0]
