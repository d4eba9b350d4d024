import fcntl
import os
import threading
import time

import pytest
import redis

from tests.services import free_port
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import hold, try_hold
from twotower_features.online import leases
from twotower_features.online.database import StoreDownError


@pytest.fixture
def spec(tmp_path):
    events = {"path": "events.csv", "user": "user", "item": "item", "time": "time"}
    return Spec.parse({"name": "shop", "events": events}, tmp_path)


@pytest.fixture
def separate(redis_url, tmp_path, monkeypatch):
    """Two homes that share Redis and a storage."""
    monkeypatch.setattr(leases, "LEASE_S", 0.6)
    shared = {"redis_url": redis_url, "storage_uri": str(tmp_path / "storage")}
    return [Settings(home=tmp_path / name, **shared) for name in "ab"]


@pytest.fixture(params=["one home", pytest.param("separate", marks=pytest.mark.slow)])
def homes(request, tmp_path):
    is_one = request.param == "one home"
    return [Settings(home=tmp_path)] * 2 if is_one else request.getfixturevalue("separate")


def is_free(spec, settings, name="writer", shared=False):
    with try_hold(spec, settings, name, shared=shared) as is_held:
        return is_held


@pytest.mark.parametrize("shared", [False, True])
def test_only_shared_holders_hold_together(spec, homes, shared):
    with hold(spec, homes[0], "writer", shared=shared):
        assert is_free(spec, homes[1], shared=True) == shared
        assert not is_free(spec, homes[1])
        assert is_free(spec, homes[1], "another")
    assert is_free(spec, homes[1])


def test_holders_take_turns(spec, homes):
    order = []

    def work(settings):
        with hold(spec, settings, "writer"):
            order.append("in")
            time.sleep(0.02)
            order.append("out")

    threads = [threading.Thread(target=work, args=[settings]) for settings in homes * 2]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert order == ["in", "out"] * 4


@pytest.mark.parametrize("take", [hold, try_hold])
@pytest.mark.parametrize("shared", [False, True])
def test_a_locked_file_is_open_as_nfs_requires(spec, tmp_path, monkeypatch, take, shared):
    """NFS makes `flock` a POSIX lock, which refuses a file that is not open for its kind."""
    modes = []

    def as_nfs(file, operation):
        modes.append(fcntl.fcntl(file, fcntl.F_GETFL) & os.O_ACCMODE)
        fcntl.lockf(file, operation)

    monkeypatch.setattr(fcntl, "flock", as_nfs)
    with take(spec, Settings(home=tmp_path), "writer", shared=shared):
        assert modes == [os.O_RDWR]


@pytest.mark.slow
def test_a_lease_is_renewed(spec, separate):
    with hold(spec, separate[0], "writer"):
        time.sleep(2 * leases.LEASE_S)
        assert not is_free(spec, separate[1])


@pytest.mark.slow
def test_a_silent_holder_keeps_its_lock_until_another_takes_it(spec, separate, monkeypatch):
    monkeypatch.setattr(leases.Lease, "_renew_until", lambda *_: None)
    storage = separate[0].storage()

    def write_after_losing():
        with hold(spec, separate[0], "writer"):
            time.sleep(1.1 * leases.LEASE_S)
            storage.write("still ours", b"")
            time.sleep(1.1 * leases.LEASE_S)
            assert is_free(spec, separate[1])
            storage.write("too late", b"")

    with pytest.raises(StoreDownError, match="lost the lock `writer`"):
        write_after_losing()
    assert storage.names() == ["still ours"]


@pytest.mark.slow
def test_a_block_that_lost_its_lease_fails_at_its_end(spec, separate):
    def outlast_an_emptied_redis():
        with hold(spec, separate[0], "writer"):
            redis.from_url(separate[0].redis_url).flushall()
            time.sleep(leases.LEASE_S)

    with pytest.raises(StoreDownError, match="lost the lock"):
        outlast_an_emptied_redis()


def test_only_what_asks_to_goes_on_while_redis_is_down(spec, tmp_path, caplog):
    home = Settings(home=tmp_path)
    shared = {"redis_url": f"redis://127.0.0.1:{free_port()}", "storage_uri": str(tmp_path)}
    down = home.model_copy(update=shared)
    with pytest.raises(StoreDownError, match="for the lock `writer`"), hold(spec, down, "writer"):
        pass
    with hold(spec, down, "writer", despite_outage=True):
        assert not is_free(spec, home)
    assert "other machines" in caplog.text
