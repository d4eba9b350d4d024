"""Which device trains, on machines with pretended GPUs."""

import pytest

from tests.training.evaluation.markets import day
from tests.training.searches import searches
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_training.device import local_device
from twotower_training.examples.preparation import prepare
from twotower_training.loop import train
from twotower_training.ray.launch import train_on_ray


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(count, driver_works=True):
        monkeypatch.setattr("torch.cuda.is_available", lambda: driver_works and count > 0)
        monkeypatch.setattr("torch.cuda.device_count", lambda: count)

    return with_gpus


@pytest.mark.parametrize(
    ("setting", "is_large", "gpus", "driver_works", "expected"),
    [
        ("auto", True, 2, True, "cuda"),
        ("auto", False, 2, True, "cpu"),
        ("auto", True, 1, True, "cpu"),
        ("auto", True, 2, False, "cpu"),
        ("cpu", True, 2, True, "cpu"),
        ("cuda", False, 2, True, "cuda"),
    ],
)
def test_the_device_of_two_workers(
    machine, monkeypatch, tmp_path, setting, is_large, gpus, driver_works, expected
):
    prepare(searches(96, training={"device": setting}), day(3), tmp_path / "examples")
    monkeypatch.setattr("twotower_training.device.FEWEST_GPU_SESSIONS", 96 if is_large else 97)
    machine(gpus, driver_works)
    assert local_device(tmp_path / "examples", workers=2) == expected


def test_a_gpu_that_is_asked_for_and_missing_is_an_error_here_and_on_ray(machine, tmp_path):
    market = searches(training={"device": "cuda", "workers": 2})
    folders = tmp_path / "examples", tmp_path / "out"
    prepare(market, day(3), folders[0])
    machine(0)
    with pytest.raises(InputError, match=r"training\.device: cuda.* 1 worker.* finds 0"):
        train(*folders)
    machine(1)
    with pytest.raises(InputError, match=r"training\.device: cuda.* 2 worker.* finds 1"):
        train_on_ray(*folders, market.spec, Settings(home=tmp_path), run_id="1")
