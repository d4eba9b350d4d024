"""Whatever happens to a run, what is live keeps answering, and the next run succeeds."""

import itertools
import os
import resource
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.twotower.forking import in_a_process
from twotower import Project, TwotowerError
from twotower.pipeline.pipelines import PIPELINES, Step
from twotower.pipeline.runner import run_step

pytestmark = pytest.mark.slow


def die_in_step(spec, step, at_rename):
    """Files are finished by renaming them, so a rename is where a step is half done."""
    renames = itertools.count(1)

    def watch(event, arguments):
        is_last = event == "os.rename" and str(arguments[1]).endswith("record.json")
        if event == "os.rename" and str(spec.parent) in str(arguments[1]):
            number = next(renames)
            if number == at_rename or (is_last and step != "validate"):
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    run_step(spec, "retrain", "fragile", Step[step], cutoff=None, local=True)


def run_without_space(spec, most_bytes):
    resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes))
    Project(spec).run(local=True)


@pytest.mark.usefixtures("one_milvus")
def test_kill_9_in_every_step(shop):
    before = shop.feed()
    for step in (each.name for each in PIPELINES["retrain"]):
        at_rename = 3 if step == "validate" else 2
        assert in_a_process(die_in_step, shop.path, step, at_rename) == -signal.SIGKILL, step
        feed = shop.feed()
        if step in ("promote", "publish", "tidy"):
            assert feed["release"] == "2"
        else:
            assert (feed["release"], feed["items"]) == ("1", before["items"]), step
        if step != "tidy":
            run_step(shop.path, "retrain", "fragile", Step[step], cutoff=None, local=True)

    assert shop.project.registry.aliases() == {"champion": "2", "challenger": "2"}
    assert shop.run().version == shop.feed()["release"] == "3"


def test_a_disk_that_fills_up(shop):
    before = shop.feed()["items"]
    for most_bytes in (10_000, 200_000):
        assert in_a_process(run_without_space, shop.path, most_bytes) == 1
        assert shop.feed()["items"] == before
    assert shop.run().version == shop.feed()["release"]


def test_two_runs_at_once_take_turns(shop):
    with ThreadPoolExecutor() as pool:
        first, second = sorted(
            pool.map(lambda _: shop.run(), range(2)), key=lambda run: run.started
        )
    assert (first.champion, first.version, second.champion, second.version) == ("1", "2", "2", "3")
    assert shop.feed()["release"] == "3"


@pytest.mark.usefixtures("one_milvus")
def test_a_corrupt_release_is_neither_promoted_nor_in_the_way(shop):
    shop.configure(gate={"approval": "manual"})
    project, record = shop.project, shop.run()
    for weights in project.settings.home.rglob(f"*{record.mlflow_run[1]}/**/*.safetensors"):
        weights.write_bytes(weights.read_bytes()[:-100])

    with pytest.raises(TwotowerError, match="Version 2"):
        project.promote()
    assert shop.feed()["release"] == "1"

    project.registry.point("champion", "2")
    shop.configure(gate={})
    assert shop.run().version == shop.feed()["release"] == "3"


@pytest.mark.usefixtures("one_milvus")
def test_a_champion_whose_files_are_gone_does_not_block_its_successor(shop):
    for folder in ("releases", "mlflow/artifacts"):
        shutil.rmtree(shop.project.settings.home / folder)
    assert shop.run().version == shop.feed()["release"] == "2"
    assert shop.project.refresh().record.snapshot
