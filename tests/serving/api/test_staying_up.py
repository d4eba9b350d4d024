"""The server beside a locked or stalled store, and under clients that are slow."""

import re
import signal
import socket
import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from datetime import UTC, datetime
from http.client import HTTPResponse
from select import select

import httpx
import pytest
import uvicorn

from benchmarks.in_memory import stored
from tests.services import free_port, redis_server
from tests.serving.steps import eventually, ids, post
from twotower_core.privacy import LOOPBACK
from twotower_features.materialization.materialize import materialize
from twotower_features.online.database import LIVE_EVENTS
from twotower_features.online.sqlite import FILE, SqliteDatabase
from twotower_features.views import repo_folder
from twotower_serving.api import protocol, reads, writes
from twotower_serving.api.app import create_app
from twotower_serving.retrieval.reloader import ReleaseReloader
from twotower_serving.retrieval.requests import MOST_BYTES
from twotower_serving.retrieval.retriever import Retriever

pytestmark = pytest.mark.slow

HEAD = b"POST /v1/events HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
NO_EVENTS = b'{"events": []}'


@contextmanager
def running(spec, settings):
    """A server in a thread, so that a test can change its limits. Yields a client."""
    app, port = create_app(ReleaseReloader(spec, settings, "champion", "memory")), free_port()
    config = uvicorn.Config(app, LOOPBACK, port, http=protocol.LimitedProtocol, log_config=None)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        eventually(lambda: server.started)
        url = f"http://{LOOPBACK}:{port}"
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def client(live):
    with running(live.spec, live.settings) as client:
        yield client


@pytest.fixture
def connect(client):
    with ExitStack() as connections:

        def connect(sent):
            address = LOOPBACK, client.base_url.port
            connection = connections.enter_context(socket.create_connection(address, 60))
            connection.sendall(sent)
            return connection

        yield connect


def status(connection):
    with HTTPResponse(connection) as reply:
        reply.begin()
        reply.read()
        return reply.status


def head(length):
    return HEAD + b"Content-Length: %d\r\n\r\n" % length


def faults(client):
    return client.get("/readyz").json()["degraded"]


def gauge(client, name):
    return float(re.search(f"^twotower_{name} (.*)", client.get("/metrics").text, re.M)[1])


def assert_refused(reply, detail):
    assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
    assert detail in reply.json()["detail"]


def test_a_held_write_lock_delays_no_read_and_shows_in_the_probes(own_home, visit, monkeypatch):
    monkeypatch.setattr(writes, "_STUCK_SECONDS", 0)
    monkeypatch.setattr(writes, "_LOCK_SECONDS", 60)
    spec, settings = own_home.spec, own_home.settings
    database = SqliteDatabase(spec, settings)
    before = len(database.members(LIVE_EVENTS))
    batches = [{"events": [visit | {"user_id": n, "item_id": "s001"}]} for n in range(46)]
    with (
        running(spec, settings) as client,
        ThreadPoolExecutor(45) as pool,
        closing(sqlite3.connect(repo_folder(spec, settings) / FILE)) as other,
    ):
        other.execute("BEGIN IMMEDIATE")
        sent = [pool.submit(post, client, "events", batch) for batch in batches[:45]]
        eventually(lambda: gauge(client, 'waiting_requests{queue="writes"}') == 44)
        assert post(client, "recommend", visit)["degraded"] == []
        assert post(client, "similar", {"item_id": "s001"})["degraded"] == []
        assert faults(client) == ["writes"]
        assert not any(each.done() for each in sent)
        other.rollback()
        assert sum(each.result()["accepted"] for each in sent) == 45
        assert faults(client) == []

        other.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr(writes, "_LOCK_SECONDS", 0.1)
        assert_refused(client.post("/v1/events", json=batches[45]), "may not be stored")
        assert_refused(client.post("/v1/events", json=batches[45]), "Nothing was stored")
        assert gauge(client, 'degraded{fault="writes"}') == 1
        other.rollback()
        eventually(lambda: not faults(client))
        post(client, "events", batches[45])
    assert len(database.members(LIVE_EVENTS)) == before + 46


def test_a_pause_of_redis_costs_nothing_and_a_stall_only_the_features(
    own_home, market, visit, tmp_path, monkeypatch
):
    port = free_port()
    settings = own_home.settings.model_copy(update={"redis_url": f"redis://{LOOPBACK}:{port}/0"})
    events = {"events": [visit | {"user_id": "new", "item_id": "s001"}]}
    with redis_server(tmp_path, port) as redis, ThreadPoolExecutor(1) as pool:
        materialize(stored(market, settings), settings, datetime.now(UTC))
        with running(own_home.spec, settings) as client:
            closed, *rest = ids(post(client, "recommend", visit))
            age = gauge(client, "feature_age_seconds")

            redis.send_signal(signal.SIGSTOP)
            waiting = pool.submit(post, client, "rank", visit | {"item_ids": rest})
            time.sleep(0.15)
            assert client.get("/healthz").is_success and not waiting.done()
            redis.send_signal(signal.SIGCONT)
            assert (ids(waiting.result()), waiting.result()["degraded"]) == (rest, [])

            post(client, "items/close", {"item_ids": [closed]})
            redis.send_signal(signal.SIGSTOP)
            assert post(client, "recommend", visit)["degraded"] == ["features"]
            with monkeypatch.context() as unasked:
                unasked.delattr("twotower_features.lookup.users.UserStore.read")
                unasked.delattr("twotower_serving.api.metrics.materialized_through")
                feed = post(client, "recommend", visit | {"k": 1000})
                assert feed["cold"] and feed["items"] and closed not in ids(feed)
                listed = client.get("/v1/items/closed").json()
                assert listed == {"item_ids": [closed], "degraded": ["features"]}
                assert faults(client) == ["features", "writes"]
                assert gauge(client, "feature_age_seconds") > age
                assert_refused(client.post("/v1/events", json=events), "Nothing was stored")

            redis.send_signal(signal.SIGCONT)
            eventually(lambda: not faults(client))
            post(client, "events", events)
            assert not post(client, "recommend", visit | {"user_id": "new"})["cold"]


def test_a_request_ends_at_its_deadline(client, monkeypatch):
    free = threading.Event()
    monkeypatch.setattr(reads, "DEADLINE_SECONDS", 0.05)
    monkeypatch.setattr(Retriever, "similar", lambda *_: free.wait(60))
    assert_refused(client.post("/v1/similar", json={"item_id": "s001"}), "was not done in")
    free.set()


def test_a_request_that_stalls_is_ended_and_one_that_keeps_coming_is_not(connect, monkeypatch):
    monkeypatch.setattr(protocol, "_ARRIVAL_SECONDS", 0.5)
    monkeypatch.setattr(protocol, "_LAST_CHANCE_SECONDS", 0.5)
    whole, piece = head(len(NO_EVENTS)) + NO_EVENTS, b" " * protocol._PROGRESS_BYTES
    idle, second = connect(whole), connect(whole)
    silent, too_large = connect(b""), connect(head(MOST_BYTES + 1))
    assert [status(idle), status(second), status(too_large)] == [200, 200, 413]
    second.sendall(HEAD)
    stalled = [second, connect(HEAD[:9]), connect(head(100) + b"{")]

    steady = connect(head(14 * len(piece) + len(NO_EVENTS)))
    for _ in range(14):
        steady.sendall(piece)
        time.sleep(0.1)
    steady.sendall(NO_EVENTS)
    assert status(steady) == 200
    assert [status(each) for each in stalled] == [408] * 3
    assert [each.recv(1) for each in (*stalled, silent, too_large)] == [b""] * 5
    idle.sendall(whole)
    assert status(idle) == 200


def test_headers_have_a_limit(connect):
    assert status(connect(HEAD + b"Cookie: ".ljust(2**16 + 1 - len(HEAD), b"x"))) == 431


def test_stalled_uploads_fill_a_limited_room_and_leave_some_for_small_bodies(client, connect):
    def upload(chunked=False):
        body = NO_EVENTS.ljust(MOST_BYTES)
        headers = {"Content-Type": "application/json"}
        return client.post("/v1/events", content=iter([body]) if chunked else body, headers=headers)

    stalled = [connect(head(MOST_BYTES) + b"{") for _ in range(16)]
    eventually(lambda: len(select(stalled, [], [], 0)[0]) == 3)
    assert_refused(upload(), "overloaded")
    assert_refused(upload(chunked=True), "overloaded")
    post(client, "events", {"events": []})
    for each in stalled:
        each.close()
    eventually(lambda: upload().is_success, 30)
    assert all(upload(chunked=True).is_success for _ in range(20))
