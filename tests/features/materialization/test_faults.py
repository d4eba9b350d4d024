import itertools
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import redis

from tests.features.materialization.failing_disk import FailingDisk
from tests.features.shop import Shop, at, live
from tests.services import ROOT, free_port, redis_server
from twotower_core.errors import InputError, TwotowerError
from twotower_core.settings import Settings
from twotower_features.materialization.materialize import materialized_through
from twotower_features.online.database import StoreDownError

pytestmark = pytest.mark.usefixtures("unregistered")

FIRST = [("ann", "a", 1), ("bob", "b", 2)]
SECOND = [("ann", "a", 1), ("ann", "c", 11), ("cat", "d", 12)]


def in_a_process(settings, code):
    """Run code on `shop`, and return the finished process."""
    script = f"""
import os, resource, signal
from tests.features.shop import *
from twotower_features.materialization import materialize as module
module.register = lambda spec, settings: None
shop = Shop(Settings(home=Path({str(settings.home)!r}), redis_url={settings.redis_url!r}))
{code}
"""
    root = ROOT
    return subprocess.run([sys.executable, "-c", script], cwd=root, capture_output=True, text=True)


def assert_holds(shop, orders, cutoff):
    wanted = {}
    for user, item, _ in reversed(orders):
        wanted.setdefault(user, []).append(item)
    assert shop.offline(cutoff) == wanted
    assert {user: [i for i, _ in shop.history(user)] for user in shop.store.sample(9)} == wanted


@pytest.mark.slow
@pytest.mark.parametrize("rerun", [SECOND, FIRST], ids=["same data", "data reverted"])
def test_a_failure_at_any_write_is_healed_by_the_next_run(tmp_path, monkeypatch, rerun):
    disk = FailingDisk(monkeypatch)
    Shop(Settings(home=tmp_path / "start")).materialize(FIRST, 10)
    for step in itertools.count(1):
        shop = Shop(Settings(home=shutil.copytree(tmp_path / "start", tmp_path / str(step))))
        disk.writes_left = step
        try:
            shop.materialize(SECOND, 20)
            break
        except OSError:
            assert materialized_through(shop.spec, shop.settings) == at(10)
        shop.materialize(rerun, 30)
        assert_holds(shop, rerun, 30)
    assert step > 10


@pytest.mark.slow
def test_kill_9_loses_no_acknowledged_event_and_leaves_no_lock(shop):
    shop.materialize(FIRST, 10)
    code = f"""
shop.journal.append([live("dan", "e", 15)])
die = lambda *progress: os.kill(os.getpid(), signal.SIGKILL)
materialize(shop.stored({SECOND}), shop.settings, at(20), die)
"""
    assert in_a_process(shop.settings, code).returncode == -signal.SIGKILL
    shop.materialize(FIRST, 30)
    assert_holds(shop, FIRST, 30)
    assert shop.history("dan") == [("e", 15)]


@pytest.mark.slow
def test_a_disk_that_fills_is_named_and_then_healed(tmp_path):
    shop = Shop(Settings(home=tmp_path))
    shop.materialize(FIRST, 10)
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))
shop.materialize([(f"user {n}", "a", 1) for n in range(5000)], 20)
"""
    assert "StoreDownError: Cannot write to" in in_a_process(shop.settings, code).stderr
    assert shop.history("user 1") == []
    shop.materialize(SECOND, 30)
    assert_holds(shop, SECOND, 30)


def test_runs_at_once_take_turns_and_the_latest_cutoff_wins(shop):
    orders = [("ann", "a", 10 * n + 1) for n in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda cutoff: shop.materialize(orders, cutoff), [20, 40, 10, 30]))
    assert len(shop.history("ann")) == 4
    assert [len(shop.offline(cutoff)["ann"]) for cutoff in (10, 20, 30, 40)] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_read_during_materializations_sees_each_event_once(shop):
    orders = [("ann", "a", second) for second in range(1, 5)]
    shop.materialize(orders, 1)
    shop.journal.append([live(user, item, second + 0.25) for user, item, second in orders])
    counts, finished = set(), threading.Event()

    def read():
        while not finished.wait(0.0002):
            counts.add(len(shop.history("ann")))

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        try:
            for cutoff in range(2, 6):
                shop.materialize(orders, cutoff)
        finally:
            finished.set()
        reader.result()
    assert counts == {4}


def test_a_writer_does_not_block_readers(tmp_path):
    shop = Shop(Settings(home=tmp_path))
    shop.materialize(FIRST)
    with closing(sqlite3.connect(shop.repo / "online.db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        assert Shop(shop.settings).history("bob") == [("b", 2)]


def test_a_newer_format_is_refused(shop):
    shop.materialize(FIRST)
    if shop.settings.redis_url:
        redis.from_url(shop.settings.redis_url).set("twotower:corner_shop:format", 99)
    else:
        with closing(sqlite3.connect(shop.repo / "online.db")) as database:
            database.execute("PRAGMA user_version = 99")
    for attempt in (lambda: shop.history("ann"), lambda: shop.materialize(SECOND)):
        with pytest.raises(TwotowerError, match=r"format 99.*Upgrade twotower"):
            attempt()


@pytest.mark.slow
def test_redis_going_away_is_reported_and_recovered_from(tmp_path):
    port = free_port()
    shop = Shop(Settings(home=tmp_path / "home", redis_url=f"redis://127.0.0.1:{port}"))
    with redis_server(tmp_path, port):
        shop.materialize(FIRST)
        shop.journal.append([live("bob", "c", 3)])
        shop.history("bob")
    for attempt in (lambda: shop.history("bob"), shop.journal.closed):
        with pytest.raises(StoreDownError, match="TWOTOWER_REDIS_URL"):
            attempt()
    with redis_server(tmp_path, port) as server:
        assert shop.history("bob") == [("c", 3), ("b", 2)]
        os.kill(server.pid, signal.SIGSTOP)
        with pytest.raises(StoreDownError, match="Timeout"):
            shop.history("bob")
        os.kill(server.pid, signal.SIGCONT)
        assert shop.history("ann") == [("a", 1)]  # Not the late reply about `bob`.


def test_a_bad_redis_address_is_explained_and_not_repeated(tmp_path):
    with pytest.raises(InputError, match="should look like") as refusal:
        Shop(Settings(home=tmp_path, redis_url="hunter2@127.0.0.1")).materialize(FIRST)
    assert "hunter2" not in str(refusal.value)
