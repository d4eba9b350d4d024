"""A home that has state when a storage is set loses none of it."""

import shutil

import pytest

from tests.released.freeze import feast_features, feeds
from tests.released.test_frozen_homes import assert_same_feeds, frozen  # noqa: F401
from twotower import InputError, Project, TwotowerError
from twotower.pipeline.runs import Run
from twotower_core.runtime.storage import Storage
from twotower_features.journal.journal import Journal

OURS = {
    "state/NAME/promotions.json": "[]",
    "state/NAME/gx/expectations/items.json": "an expectation",
    "state/NAME/feast-repo-0123456789ab": "../features",
    "features/NAME/expiry/expired.parquet": "events before the window",
    "features/NAME/erased/0123": "",
    "served/NAME/2025-01-01/000000-a.parquet": "feeds",
    "runs/NAME/retrain-1/record.json": "{}",
    "events/NAME/1-a.parquet": "events",
    "events/NAME/manifest.json": "{}",
}
NOT_MOVED = {"features/NAME/online.db": "the journal", "features/NAME/mine.py": "a user's views"}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".lock")
    return {
        file.relative_to(folder).as_posix().replace("simulated_eats", "NAME"): file.read_text()
        for file in files
    }


@pytest.fixture
def spec(simulation, tmp_path, monkeypatch):
    """The path of a spec whose home has files, and whose storage is set and empty."""
    for name, content in (OURS | NOT_MOVED).items():
        Storage(str(tmp_path / "home")).write(
            name.replace("NAME", simulation.spec.slug), content.encode(), durable=False
        )
    monkeypatch.setenv("TWOTOWER_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TWOTOWER_STORAGE_URI", str(tmp_path / "storage"))
    (tmp_path / "spec.yaml").write_text(simulation.spec.model_dump_json())
    return tmp_path / "spec.yaml"


@pytest.mark.parametrize("copies", range(len(OURS)))
def test_a_move_that_is_interrupted_keeps_others_away_and_goes_on(
    spec, tmp_path, monkeypatch, copies
):
    allowed, put_file = iter(range(copies)), Storage.put_file
    with monkeypatch.context() as failing:
        failing.setattr(Storage, "put_file", lambda *given: (next(allowed), put_file(*given)))
        with pytest.raises(StopIteration):
            Project(spec)
        assert contents(tmp_path / "home").items() >= OURS.items()
        failing.setenv("TWOTOWER_HOME", str(tmp_path / "another"))
        with pytest.raises(TwotowerError, match="Another home is moving"):
            Run.start(Project(spec).spec, "features")
    for _ in range(2):
        Project(spec)
        assert (contents(tmp_path / "storage"), contents(tmp_path / "home")) == (OURS, NOT_MOVED)


def test_a_suite_written_in_the_home_after_the_move_is_refused(spec, tmp_path):
    project = Project(spec)
    (project.settings.folder("state", project.spec.slug, "gx") / "items.json").write_text("mine")
    with pytest.raises(InputError, match=r"Both the home .* have state/simulated_eats/gx,"):
        Project(spec)
    assert contents(tmp_path / "storage") == OURS
    assert "mine" in contents(tmp_path / "home").values()


def test_a_storage_that_is_the_home_needs_no_move(spec, tmp_path, monkeypatch):
    monkeypatch.setenv("TWOTOWER_STORAGE_URI", str(tmp_path / "home/../home"))
    Project(spec)
    assert contents(tmp_path / "home") == OURS | NOT_MOVED


@pytest.mark.slow
def test_a_released_home_moves_to_a_bucket_whole(frozen, bucket, monkeypatch):  # noqa: F811
    before, expected = frozen
    home, history = before.settings.home, before.status().promotions
    monkeypatch.setenv("TWOTOWER_STORAGE_URI", bucket.url)
    project = Project(home.with_name("spec.yaml"))
    for folder in ("state", "runs", "snapshots", "indexes", "releases"):
        shutil.rmtree(home / folder, ignore_errors=True)
    assert not list((home / "features").rglob("*.parquet"))

    assert project.status().promotions == history
    assert feast_features(project, expected["users"], expected["labelled_at"]) == expected["feast"]
    assert_same_feeds(feeds(project, expected["requests"]), expected["feeds"]["2"])
    assert project.rollback() == "1"
    assert_same_feeds(feeds(project, expected["requests"]), expected["feeds"]["1"])
    new_database = project.settings.model_copy(update={"home": home.with_name("new")})
    assert Journal(project.spec, new_database).is_erased(expected["erased"])
