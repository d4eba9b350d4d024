import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

import httpx
import pytest

from tests.services import free_port, wait_for_port
from twotower.pipeline.pipelines import Step
from twotower.pipeline.runner import run_step
from twotower_serving.registry.promotion_history import Promotion, Promotions
from twotower_serving.registry.versions import Registry

# `twotower`, with a server that looks at the alias every 0.1 s and not every two.
EAGER_COMMAND = """
from unittest import mock
from twotower.cli import main
with mock.patch("twotower_serving.retrieval.reloader._POLL_SECONDS", 0.1):
    main()
"""


def history(*moves, deleted=()):
    """`"2"` is a promotion of version 2, and `"-2"` a rollback to it."""
    now = datetime.now(UTC)
    return Promotions(
        SimpleNamespace(exists=lambda version: version not in deleted),
        [
            Promotion(time=now, version=move.lstrip("-"), by="rollback" if "-" in move else "gate")
            for move in moves
        ],
    )


def test_each_rollback_undoes_one_more_promotion():
    assert history().previous is None
    assert history("1").previous is None
    assert history("1", "2", "3").previous == "2"
    assert history("1", "2", "3", "-2").previous == "1"
    assert history("1", "2", "3", "-2", "-1").previous is None
    assert history("1", "2", "-1", "3").previous == "1"
    assert history("1", "2", "2").previous == "1"


def test_a_rollback_skips_deleted_versions():
    assert history("1", "2", "3", deleted="2").previous == "1"
    assert history("1", "2", "3", "-1", deleted="2").previous is None
    assert history("1", "2", "3", "-1", "4", deleted="2").previous == "1"
    assert history("1", "2", "1", deleted="2").previous is None


def published(project):
    """The versions that Feast's client says made a user's and an item's vector."""
    from feast import FeatureStore

    store = FeatureStore(repo_path=project.status().feast_repo)
    keys = {"user_embedding": {"user_id": "u001"}, "item_embedding": {"item_id": "s001"}}
    lookups = (store.get_online_features([f"{view}:release"], [key]) for view, key in keys.items())
    return {each.to_dict()["release"][0] for each in lookups}


@pytest.fixture(scope="module")
def three_versions(early_shop, training_once, tmp_path_factory):
    shop = early_shop.copy_to(tmp_path_factory.mktemp("retrained"))
    with training_once():
        shop.run()
        shop.run()
    return shop


@pytest.fixture
def retrained(three_versions, tmp_path):
    """A shop in which the gate has promoted versions 1, 2 and 3."""
    return three_versions.copy_to(tmp_path)


@pytest.mark.slow
@pytest.mark.usefixtures("one_milvus")
def test_published_vectors_follow_every_move_of_the_alias(shop):
    project = shop.project
    shop.run()
    assert published(project) == {"2"}
    project.rollback()
    assert published(project) == {"1"}
    project.promote("2")
    assert published(project) == {"2"}

    project.registry.point("champion", "1")  # As MLflow's UI does.
    for attempt, done in enumerate(("vectors in Feast", "nothing: the vectors are those of")):
        assert done in run_step(shop.path, "publish", str(attempt), Step.publish, cutoff=None)[0]
        assert published(project) == {"1"}


@pytest.mark.slow
@pytest.mark.parametrize("alias_moved", [False, True])
def test_a_killed_rollback_is_finished_by_running_it_again(retrained, monkeypatch, alias_moved):
    project = retrained.project

    def point_and_die(registry, alias, version, point=Registry.point):
        if alias_moved:
            point(registry, alias, version)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Registry, "point", point_and_die)
        project.rollback()
    assert project.status().held == alias_moved
    assert project.rollback() == "2"
    assert published(project) == {"2"}
    assert [move.by for move in project.status().promotions] == ["gate"] * 3 + ["rollback"]
    assert project.rollback() == "1"


@pytest.mark.slow
def test_deleting_champions_in_mlflow_breaks_neither_runs_nor_rollback(retrained):
    project = retrained.project
    project.registry._client.delete_model_version(project.spec.name, "2")
    project.refresh()

    project.registry._client.delete_model_version(project.spec.name, "3")  # And so the alias.
    with (
        mock.patch.object(Registry, "point", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        project.rollback()
    assert project.rollback() == retrained.feed()["release"] == "1"


def test_a_rollback_holds_until_the_next_promotion():
    assert history("1", "2", "-1").held
    assert not history("1", "2", "-1", "1").held


@pytest.mark.slow
@pytest.mark.usefixtures("one_milvus")
def test_50_moves_under_load_give_no_error_and_no_mixed_answer(shop):
    project = shop.project
    shop.run()
    expected = {"2": shop.feed(k=20)["items"]}
    project.rollback()
    expected["1"] = shop.feed(k=20)["items"]
    assert [item["score"] for item in expected["1"]] != [item["score"] for item in expected["2"]]

    port, body, done = free_port(), shop.request | {"k": 20}, threading.Event()
    serving = []

    def load():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
            while not done.is_set():
                answer = client.post("/v1/recommend", json=body).raise_for_status().json()
                wanted = expected[answer["release"]]
                assert answer["degraded"] == []
                assert [item["score"] for item in answer["items"]] == pytest.approx(
                    [item["score"] for item in wanted], abs=1e-3
                )
                serving.append(answer["release"])

    def wait_until_serving(version):
        while serving[-10:] != [version] * 10:
            assert not any(client.done() and not client.result() for client in clients)
            time.sleep(0.01)

    command = [sys.executable, "-c", EAGER_COMMAND, "serve", shop.path, "--port", str(port)]
    with subprocess.Popen(command) as server, ThreadPoolExecutor() as pool:
        try:
            wait_for_port(port, server)
            clients = [pool.submit(load) for _ in range(2)]
            wait_until_serving("1")
            for move in itertools.islice(itertools.cycle([project.promote, project.rollback]), 50):
                wait_until_serving(move())
        finally:
            done.set()
            pool.shutdown()
            server.terminate()
    for client in clients:
        client.result()
    assert len(serving) > 500
