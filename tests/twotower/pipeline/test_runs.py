"""What runs keep in a storage, and for how long."""

import os
import time

import pytest

from twotower.pipeline.runs import RUNS_KEPT, Run, runs_folder
from twotower.pipeline.steps.tidy import ABANDONED_AFTER_SECONDS, tidy


@pytest.fixture
def storage(tmp_path, monkeypatch):
    monkeypatch.setenv("TWOTOWER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TWOTOWER_STORAGE_URI", str(tmp_path / "storage"))
    return tmp_path / "storage"


def test_a_password_in_the_spec_is_not_stored(simulation, storage):
    events = simulation.spec.events.model_copy(update={"path": "postgresql://me:hunter2@db/shop"})
    spec = simulation.spec.model_copy(update={"events": events})
    Run.start(spec, "features", "1")
    assert Run.resume(spec, "features", "1").spec.signature == spec.signature
    assert not any("hunter2" in file.read_text() for file in storage.rglob("*.json"))


def test_the_newest_runs_are_kept(simulation, storage):
    for number in reversed(range(RUNS_KEPT + 2)):
        run = Run.start(simulation.spec, "features", str(number))
        os.utime(run.folder / "record.json", (1000 - number,) * 2)
    kept = runs_folder(run.spec, run.settings).children()
    assert kept == sorted(f"features-{number}" for number in range(RUNS_KEPT))


@pytest.mark.slow
def test_what_was_abandoned_two_days_ago_is_pruned(simulation, storage):
    spec = simulation.spec

    def leftovers(name, job):
        run = Run.start(spec, "retrain", name)
        files = [f"{spec.name}-{job * 16}/checkpoint", f"served/{spec.slug}/day/.draft-{name}"]
        for file in files:
            run.settings.storage().write(file, b"")
        return [run.work / "spec.json", *(storage / file for file in files)]

    old = leftovers("old", "a")
    others = [
        storage / f"{spec.name}-two-{'b' * 16}/file",
        storage / f"{spec.name}-{'c' * 16}/file",
    ]
    for file in others:
        file.parent.mkdir()
        file.touch()
    for file in storage.rglob("*"):
        os.utime(file, (time.time() - ABANDONED_AFTER_SECONDS - 60,) * 2)
    recent = leftovers("recent", "c")
    tidy(Run.start(spec, "features"))
    assert not any(file.exists() for file in old)
    assert all(file.exists() for file in (*recent, *others))
