"""`twotower serve` as a process."""

import json
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import polars as pl
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.serving.steps import eventually, ids, milvus_owners, post, register, serving
from twotower_core.errors import InputError
from twotower_serving.api import served_log
from twotower_serving.api.server import serve
from twotower_serving.registry.versions import CHAMPION, Registry

pytestmark = pytest.mark.slow


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_taken_port_is_named(simulation, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(InputError, match=f"Port {port} is taken"):
            serve(simulation.write(tmp_path), port=port)


def test_an_address_beyond_loopback_needs_a_key(simulation, tmp_path, monkeypatch):
    monkeypatch.delattr(socket, "create_server")  # So that this test can never listen there.
    with pytest.raises(InputError, match="TWOTOWER_API_KEY"):
        serve(simulation.write(tmp_path), host="0.0.0.0")


def test_swaps_under_load_fail_no_request_and_mix_no_releases(own_home, tiny_release, visit):
    with own_home.path.open("a") as spec:
        spec.write("serving: {log: true}\n")
    registry, other = Registry(own_home.spec, own_home.settings), tiny_release("hadamard")
    version, done, answers = register(own_home, other), threading.Event(), []

    with serving(own_home) as (process, client), ThreadPoolExecutor(2) as pool:

        def ask():
            while not done.wait(0.01):
                answers.append(post(client, "recommend", visit))

        askers = [pool.submit(ask) for _ in range(2)]
        try:
            for target in ("1", version, "1", version):
                registry.point(CHAMPION, target)
                eventually(lambda: answers and answers[-1]["release"] == target)  # noqa: B023
        finally:
            done.set()
        for asker in askers:
            asker.result()
        post(client, "recommend", visit | {"user_id": "someone else"})

    assert process.returncode == 0
    assert not milvus_owners(own_home.settings)
    assert not any(answer["degraded"] for answer in answers)
    assert len({(answer["release"], json.dumps(answer["items"])) for answer in answers}) == 2
    lines = (own_home.path.parent / "serve.log").read_text().splitlines()
    assert {json.loads(line)["level"] for line in lines} == {"info"}

    files = served_log.folder(own_home.spec, own_home.settings).path / "*" / "*.parquet"
    logged = pl.read_parquet(files).filter(user_id=visit["user_id"])
    logged = logged.select("request_id", "release", pl.col("items").list.first().struct["id"])
    assert set(logged.rows()) == {(a["request_id"], a["release"], ids(a)[0]) for a in answers}
    served_log.erase_user(own_home.spec, own_home.settings, visit["user_id"])
    assert pl.read_parquet(files)["user_id"].to_list() == ["someone else"]


def test_workers_share_closures_and_counts_and_do_not_outlive_their_parent(own_home, visit):
    options = "--workers", "2", "--search", "memory"
    with serving(own_home, *options, TWOTOWER_API_KEY="sesame") as (process, client):
        assert client.post("/v1/recommend", json=visit).status_code == 401
        client.headers.update({"Authorization": "Bearer sesame", "Connection": "close"})
        log = own_home.path.parent / "serve.log"
        eventually(lambda: log.read_text().count("Serving release") == 2)
        served = [json.loads(line) for line in log.read_text().splitlines()]
        workers = [psutil.Process(line["pid"]) for line in served if "index" in line]

        def through(worker, route, body):
            other = workers[1 - worker]
            other.suspend()
            try:
                return post(client, route, body)
            finally:
                other.resume()

        best = ids(through(0, "recommend", visit))[0]
        through(1, "items/close", {"item_ids": [best]})
        assert best not in ids(through(0, "recommend", visit)) + ids(through(1, "recommend", visit))

        families = text_string_to_metric_families(client.get("/metrics").text)
        counts = {sample.name: sample.value for family in families for sample in family.samples}
        assert counts["twotower_answers_total"] == 3
        assert "sesame" not in log.read_text()

        process.kill()
        eventually(lambda: all(map(has_ended, workers)))
