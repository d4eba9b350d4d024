import os
import re
import signal
import socket
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.processes import Family, edit_spec, is_loopback
from tests.services import eventually, program
from tests.training.evaluation.markets import day
from tests.training.searches import searches
from twotower_core.errors import TwotowerError
from twotower_core.privacy import private_ray
from twotower_core.settings import Settings
from twotower_training.examples.preparation import prepare
from twotower_training.ray.launch import train_on_ray

pytestmark = pytest.mark.slow


def test_our_home_stops_ray_from_asking_the_clouds(tmp_path):
    import ray.dashboard
    from ray._common.usage.usage_lib import get_cluster_config_to_report

    caller = Path(ray.dashboard.__path__[0], "modules/usage_stats/usage_stats_head.py").read_text()
    (name,) = re.findall(r'expanduser\("~/(.*?)"\)', caller)
    with mock.patch("requests.get") as get:
        get_cluster_config_to_report(tmp_path / name)
        assert get.called
        get.reset_mock()
        get_cluster_config_to_report(Path(private_ray(tmp_path)["HOME"], name))
        assert not get.called


def test_a_run_on_two_workers_survives_a_kill_stays_on_loopback_and_leaves_nothing(
    simulation, tmp_path
):
    from tests.training.ray.trap import Trap

    spec = edit_spec(simulation.write(tmp_path), training={"workers": 2})
    trap, family, trace = Trap(tmp_path / "trap"), Family(), tmp_path / "trace"
    calls = "trace=connect,listen,sendto,sendmmsg"
    strace = [program("strace"), "-f", "--seccomp-bpf", "-qq", "-yy", "-s0", "-e", calls]
    with subprocess.Popen(
        [*strace, "-e", "signal=none", "-o", trace, program("twotower"), "run", spec],
        env=os.environ | trap.environment | family.environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as run:
        try:
            os.kill(trap.caught(), signal.SIGKILL)
        finally:
            trap.open()
        output = run.communicate(timeout=600)[0]

    assert run.returncode == 0, output
    assert "on Ray Train" in output
    assert "pid=" not in output
    assert sorted(trap.starts()) == ["0/2 fresh", "0/2 resumed", "1/2 fresh", "1/2 resumed"]
    assert family.alive() == []

    text = trace.read_text()
    reached = re.findall(r'(?:inet_addr\(|inet_pton\(AF_INET6, )"(.*?)"', text)
    listening = re.findall(r"listen\(\d+<TCP(?:v6)?:\[\[?(.*?)\]?:\d+\]>", text)
    assert reached
    assert len(listening) == len(re.findall(r"listen\(\d+<TCP", text)) > 0
    assert {address for address in reached + listening if not is_loopback(address)} == set()
    assert "htons(53)" not in text


def test_kill_9_of_the_caller_ends_ray_and_the_next_call_resumes(market, trained_model, tmp_path):
    from tests.training.ray.trap import Trap
    from twotower_training.evaluation.splitting import default_split
    from twotower_training.loop import TrainedModel

    trap, family = Trap(tmp_path / "trap"), Family()
    prepare(market, default_split(market), tmp_path / "examples")
    script = f"""
from pathlib import Path
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_training.ray.launch import train_on_ray
spec = Spec.model_validate_json({market.spec.model_dump_json()!r})
settings = Settings(home=Path.cwd())
train_on_ray(Path("examples"), Path("out"), spec, settings, run_id="1", progress=print)
"""
    command = [program("python"), "-uc", script]
    options = {"cwd": tmp_path, "env": os.environ | trap.environment | family.environment}
    with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as caller:
        try:
            trap.caught()
        finally:
            caller.kill()
        assert b"validation" in caller.stdout.read()
    eventually(lambda: not family.alive(), 60)

    trap.open()
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, **options)
    assert trap.starts() == ["0/1 fresh", "0/1 resumed"]
    unbroken = trained_model.record.curve
    resumed = TrainedModel.load(tmp_path / "out").record.curve
    assert [p.validation for p in resumed] == pytest.approx([p.validation for p in unbroken])
    assert not list(tmp_path.glob("ray-*"))


@pytest.mark.parametrize(
    ("address", "storage", "advice"),
    [
        ("http://127.0.0.1:{port}", None, "set TWOTOWER_STORAGE_URI"),
        ("http://127.0.0.1:{port}", "file/shared", "Cannot write"),
        ("http://127.0.0.1:{port}", "shared", "does not answer"),
        ("auto", "shared", "Jobs API"),
    ],
)
def test_a_cluster_that_is_named_wrongly_is_explained(market, tmp_path, address, storage, advice):
    (tmp_path / "file").touch()
    prepare(searches(), day(3), tmp_path / "examples")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = Settings(
            home=tmp_path,
            ray_address=address.format(port=deaf.getsockname()[1]),
            storage_uri=storage and str(tmp_path / storage),
        )
        with pytest.raises(TwotowerError, match=advice):
            train_on_ray(tmp_path / "examples", tmp_path / "out", market.spec, settings, run_id="1")
