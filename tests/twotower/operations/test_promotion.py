import itertools
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import httpx
import pytest

from tests.services import free_port, wait_for_port
from twotower_serving.registry.promotions import Promotion, Promotions


def history(*moves):
    """`"2"` is a promotion of version 2, and `"-2"` a rollback to it."""
    now = datetime.now(UTC)
    return Promotions(
        None,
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


def test_a_rollback_holds_until_the_next_promotion():
    assert history("1", "2", "-1").held
    assert not history("1", "2", "-1", "1").held


@pytest.mark.slow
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
        while serving[-1:] != [version]:
            assert not any(client.done() and not client.result() for client in clients)
            time.sleep(0.01)

    command = [sys.executable, "-m", "twotower", "serve", shop.path, "--port", str(port)]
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
