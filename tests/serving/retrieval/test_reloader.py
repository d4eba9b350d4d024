"""Following the alias, and answering through faults. The tests do the polling themselves."""

import threading
from dataclasses import replace
from datetime import UTC, datetime

import polars as pl
import pytest
from fastapi.testclient import TestClient

from benchmarks.in_memory import stored
from tests.services import free_port, redis_server
from tests.serving.steps import eventually, ids, milvus_owners, post, register
from twotower import Project
from twotower_core.data.market import Market
from twotower_core.errors import TwotowerError
from twotower_features.materialization.materialize import materialize
from twotower_serving.api.app import create_app
from twotower_serving.index.building import build_index
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.snapshots import make_current, take_snapshot
from twotower_serving.registry.promotion_history import promotions
from twotower_serving.registry.versions import CHAMPION, Registry
from twotower_serving.retrieval import milvus_link
from twotower_serving.retrieval.reloader import ReleaseReloader

pytestmark = pytest.mark.slow


@pytest.fixture
def follow(own_home):
    reloaders = []

    def follow(search="memory", alias=CHAMPION, **settings):
        reloader = ReleaseReloader(
            own_home.spec, own_home.settings.model_copy(update=settings), alias, search
        )
        reloaders.append(reloader)
        reloader.poll()
        return reloader, TestClient(create_app(reloader), base_url="http://localhost")

    yield follow
    for reloader in reloaders:
        reloader.close()


@pytest.fixture
def registry(own_home):
    return Registry(own_home.spec, own_home.settings)


def test_a_server_may_start_before_there_is_a_release(follow, registry, visit):
    reloader, client = follow(alias="canary")
    assert client.get("/healthz").is_success and client.get("/metrics").is_success
    for reply in (client.get("/readyz"), client.post("/v1/recommend", json=visit)):
        assert reply.status_code == 503
        assert "has the alias `canary`" in reply.json()["detail"]
    post(client, "events", {"events": [visit | {"item_id": "s001"}]})

    registry.point("canary", "1")
    reloader.poll()
    assert client.get("/readyz").json()["release"] == "1"


def test_a_rollback_keeps_the_newest_catalogue_and_the_closures(
    follow, own_home, registry, market, tiny_release, visit
):
    reloader, client = follow("milvus")
    visit = visit | {"k": 1000}
    first = post(client, "recommend", visit)
    dropped, closed, copied = ids(first)[:3]
    post(client, "items/close", {"item_ids": [closed]})

    items = market.dataset.items
    items = pl.concat([items, items.filter(id=copied).with_columns(id=pl.lit("zz new"))])
    items = items.with_columns(pl.col("available") & (pl.col("id") != dropped))
    changed = Market(market.spec, replace(market.dataset, items=items))
    snapshot = take_snapshot(changed, own_home.settings, datetime.now(UTC))
    version = register(own_home, tiny_release("dot"))
    build_index(own_home.spec, own_home.settings, version, tiny_release("dot"), snapshot)
    reloader.poll()
    assert post(client, "recommend", visit)["release"] == "1"

    for target in (version, "1"):
        registry.point(CHAMPION, target)
        reloader.poll()
        answer = post(client, "recommend", visit)
        assert (answer["release"], answer["degraded"]) == (target, [])
        assert set(ids(answer)) == set(ids(first)) - {dropped, closed} | {"zz new"}
    with promotions(registry) as known:
        assert [move.version for move in known.history] == ["1", version, "1"]

    assert client.get("/v1/items/closed").json() == {"item_ids": [closed]}
    post(client, "items/reopen", {"item_ids": [closed]})
    assert closed in ids(post(client, "recommend", visit))


def test_a_replica_serves_a_version_promoted_by_hand_from_memory_until_its_collection_exists(
    follow, own_home, registry, market, tiny_release, visit, tmp_path
):
    spec, storage = own_home.spec, tmp_path / "storage"
    settings = own_home.settings.model_copy(update={"storage_uri": str(storage)})
    make_current(spec, settings, take_snapshot(market, settings, datetime.now(UTC)).name)
    registry.point(CHAMPION, version := register(own_home, tiny_release("dot")))
    stored_files = sorted(storage.rglob("*"))

    reloader, client = follow("milvus", storage_uri=str(storage))
    before = post(client, "recommend", visit)
    assert (before["release"], before["degraded"]) == (version, [])
    assert reloader.loaded.search.mode == "memory"
    assert sorted(storage.rglob("*")) == stored_files and not milvus_owners(settings)

    build_index(spec, settings, version, tiny_release("dot"))
    eventually(lambda: reloader.loaded.search.mode == "milvus" and reloader.loaded.search.working)
    after = post(client, "recommend", visit)
    assert (ids(after), after["degraded"]) == (ids(before), [])


def test_a_milvus_that_will_not_load_delays_nothing_and_is_logged(
    follow, visit, monkeypatch, caplog
):
    may_load, load = threading.Event(), Milvus.load
    monkeypatch.setattr(milvus_link, "_LOAD_SECONDS", 0.1)
    monkeypatch.setattr(Milvus, "load", lambda *given: may_load.wait() and load(*given))
    _, client = follow("milvus")
    answer = post(client, "recommend", visit)
    assert (len(answer["items"]), answer["degraded"]) == (10, ["milvus"])
    assert "has not loaded the collection" in caplog.text
    may_load.set()
    eventually(lambda: not post(client, "recommend", visit)["degraded"])


def test_a_server_never_makes_a_lost_collection_and_a_refresh_does(follow, own_home, visit, caplog):
    reloader, client = follow("milvus")
    with Milvus.connect(own_home.settings) as milvus:
        milvus.drop(reloader.loaded.index.name)
        assert post(client, "recommend", visit)["degraded"] == ["milvus"]
        eventually(lambda: "Run `twotower refresh`" in caplog.text)
        assert not milvus.client.list_collections()
    Project(own_home.path).refresh(local=True)
    reloader.poll()
    assert post(client, "recommend", visit)["degraded"] == []


def corrupt(folder):
    (folder / "weights.safetensors").write_bytes(b"")


def from_the_future(folder):
    (folder / "release.json").write_text('{"format": 99}')


@pytest.mark.parametrize(("damage", "cause"), [(corrupt, "corrupt"), (from_the_future, "format")])
def test_a_release_that_will_not_load_leaves_the_old_one_serving(
    follow, own_home, registry, tiny_release, visit, caplog, damage, cause
):
    reloader, client = follow()
    for version, degraded in [
        (register(own_home, tiny_release("dot"), damage), ["release"]),
        ("1", []),
    ]:
        registry.point(CHAMPION, version)
        reloader.poll()
        answer = post(client, "recommend", visit)
        assert (answer["release"], answer["degraded"]) == ("1", degraded)
    assert cause in caplog.text


def test_answers_go_on_while_mlflow_is_down(follow, visit, monkeypatch):
    def down(*_):
        raise TwotowerError("MLflow failed.")

    reloader, client = follow()
    with monkeypatch.context() as outage:
        outage.setattr(Registry, "aliases", down)
        reloader.poll()
        assert post(client, "recommend", visit)["degraded"] == ["mlflow"]
        assert client.get("/readyz").json()["degraded"] == ["mlflow"]
    reloader.poll()
    assert post(client, "recommend", visit)["degraded"] == []


def test_a_killed_milvus_changes_no_feed_and_comes_back(follow, own_home, visit):
    _, client = follow("milvus")
    before = post(client, "recommend", visit)
    (owner,) = milvus_owners(own_home.settings)
    owner.kill()
    during = post(client, "recommend", visit)
    assert (ids(during), during["degraded"]) == (ids(before), ["milvus"])
    eventually(lambda: not post(client, "recommend", visit)["degraded"])
    assert len(milvus_owners(own_home.settings)) == 1


def test_a_release_loads_while_milvus_is_down(follow, visit):
    _, client = follow("milvus", milvus_uri=f"http://127.0.0.1:{free_port()}")
    answer = post(client, "recommend", visit)
    assert (len(answer["items"]), answer["degraded"]) == (10, ["milvus"])


def test_without_redis_users_are_cold_closures_stand_and_writes_are_refused(
    follow, market, visit, tmp_path
):
    port, events = free_port(), {"events": [visit | {"item_id": "s001"}]}
    reloader, client = follow(redis_url=f"redis://127.0.0.1:{port}/0")
    with redis_server(tmp_path, port):
        materialize(stored(market, reloader.settings), reloader.settings, datetime.now(UTC))
        eventually(lambda: not post(client, "recommend", visit)["degraded"])
        closed = ids(post(client, "recommend", visit))[0]
        post(client, "items/close", {"item_ids": [closed]})
        before = post(client, "recommend", visit)

    during = post(client, "recommend", visit | {"k": 1000})
    assert (during["degraded"], during["cold"]) == (["features"], True)
    assert closed not in ids(during) and ids(during)
    assert client.post("/v1/events", json=events).status_code == 503

    with redis_server(tmp_path, port):
        eventually(lambda: not post(client, "recommend", visit)["degraded"])
        assert not before["cold"]
        assert post(client, "recommend", visit)["items"] == before["items"]
