import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from tests.processes import stalled
from tests.services import free_port
from tests.serving.steps import eventually, milvus_owners
from twotower_core.geo.cells import Cells
from twotower_core.runtime.progress import unwatched
from twotower_core.settings import Settings
from twotower_serving.index.lists import Lists
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.client import Milvus, MilvusDownError
from twotower_serving.index.milvus.layout import Layout

pytestmark = pytest.mark.slow

VECTORS = np.arange(20, dtype=np.float32).reshape(10, 2)
LISTS = Lists(np.arange(10), Cells(np.array([0, 4, 10]), None, None, None), VECTORS[:2], None)
HOLDER = """
import pathlib, sys
from twotower_core.settings import Settings
from twotower_serving.index.milvus.lite import connect
with connect(Settings(home=pathlib.Path(sys.argv[1]))) as uri:
    print(uri, flush=True)
    input()
"""


def holder(home):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen([sys.executable, "-c", HOLDER, home], text=True, **pipes)


def test_clients_share_one_owner_on_loopback_that_goes_with_the_last_of_them(tmp_path):
    settings = Settings(home=tmp_path)
    with holder(tmp_path) as first, holder(tmp_path) as second:
        assert first.stdout.readline() == second.stdout.readline()
        (owner,) = milvus_owners(settings)
        listening = [each for each in owner.net_connections() if each.status == psutil.CONN_LISTEN]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in listening} == {"127.0.0.1"}

        first.communicate("\n")
        with Milvus.connect(settings) as milvus:
            assert not milvus.has("anything")
        assert milvus_owners(settings) == [owner]

        second.kill()
        eventually(lambda: not milvus_owners(settings))


def test_a_killed_owner_is_replaced_once_and_an_unfinished_load_is_never_seen(tmp_path):
    settings = Settings(home=tmp_path)

    def die(done, total, note):
        owner.kill()
        raise InterruptedError

    def find(_):
        with lite.connect(settings) as uri:
            return uri

    with lite.connect(settings):
        (owner,) = milvus_owners(settings)
        with pytest.raises(InterruptedError), Milvus.connect(settings) as milvus:
            milvus.create("items", VECTORS, LISTS, Layout(), die)
        eventually(lambda: not owner.is_running())
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(find, range(4)))) == 1

        with Milvus.connect(settings) as milvus:
            assert not milvus.has("items")
            milvus.create("items", VECTORS, LISTS, Layout(), unwatched)
            milvus.load("items")
            rows, products = milvus.search(
                "items", Layout(), np.array([0]), np.array([1.0, 0]), 2, 60
            )
            assert (rows.tolist(), products.tolist(), milvus.count("items")) == ([3, 2], [6, 4], 10)
    assert not milvus_owners(settings)


def test_a_collection_that_is_slow_to_open_is_waited_for(tmp_path, monkeypatch):
    settings = Settings(home=tmp_path)
    with Milvus.connect(settings) as milvus, ThreadPoolExecutor(1) as pool:
        monkeypatch.setattr("twotower_serving.index.milvus.client._CONNECT_SECONDS", 0.1)
        with stalled(milvus_owners(settings)[0].pid):
            found = pool.submit(milvus.has, "items")
            time.sleep(0.5)
        assert found.result() is False


def test_an_unreachable_server_is_reported_without_its_secrets(tmp_path):
    uri = f"http://user:hunter2@127.0.0.1:{free_port()}"
    settings = Settings(home=tmp_path, milvus_uri=uri, milvus_token="hunter2")
    with pytest.raises(MilvusDownError) as failure, Milvus.connect(settings):
        pass
    assert "hunter2" not in str(failure.value)
    assert not milvus_owners(settings)
