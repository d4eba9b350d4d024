import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import polars as pl
import psutil
import pytest

from tests.services import free_port
from tests.serving.steps import eventually, milvus_owners
from twotower_core.errors import TwotowerError
from twotower_core.runtime.progress import unwatched
from twotower_core.settings import Settings
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.bulk_import import bulk_import
from twotower_serving.index.milvus.client import Milvus, MilvusDownError
from twotower_serving.index.milvus.partitions import Partitions

pytestmark = pytest.mark.slow

VECTORS = np.arange(20, dtype=np.float32).reshape(10, 2)
PARTITIONS = Partitions(np.array([0, 4, 10]))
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
            milvus.create("items", VECTORS, PARTITIONS, die)
        eventually(lambda: not owner.is_running())
        with ThreadPoolExecutor(4) as pool:
            assert len(set(pool.map(find, range(4)))) == 1

        with Milvus.connect(settings) as milvus:
            assert not milvus.has("items")
            milvus.create("items", VECTORS, PARTITIONS, unwatched)
            milvus.load("items")
            rows, products = milvus.search("items", np.array([1.0, 0]), ["p0"], 2, seconds=60)
            assert (rows.tolist(), products.tolist(), milvus.count("items")) == ([3, 2], [6, 4], 10)
    assert not milvus_owners(settings)


def test_an_unreachable_server_is_reported_without_its_secrets(tmp_path):
    uri = f"http://user:hunter2@127.0.0.1:{free_port()}"
    settings = Settings(home=tmp_path, milvus_uri=uri, milvus_token="hunter2")
    with pytest.raises(MilvusDownError) as failure, Milvus.connect(settings):
        pass
    assert "hunter2" not in str(failure.value)
    assert not milvus_owners(settings)


@pytest.fixture
def importer(tmp_path):
    """A stand-in for a Milvus server's import API, as its REST reference describes it."""
    imported, states = {}, ["Importing", "Completed", "Completed"]

    class Api(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if self.headers["Authorization"] != "Bearer root:secret":
                reply = {"code": 1800, "message": "user hasn't authenticated"}
            elif self.path == "/v2/vectordb/jobs/import/create":
                ((key,),) = body["files"]
                name = body["collectionName"], body["partitionName"]
                imported[name] = pl.read_parquet(tmp_path / key)
                reply = {"code": 0, "data": {"jobId": str(len(imported))}}
            else:
                reply = {"code": 0, "data": {"state": states.pop(0), "reason": "no space"}}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Api) as server:
        threading.Thread(target=server.serve_forever).start()
        uri = f"http://127.0.0.1:{server.server_port}"

        def run(token):
            settings = Settings(
                home=tmp_path, milvus_uri=uri, milvus_token=token, milvus_bucket=str(tmp_path)
            )
            (tmp_path / "twotower-import" / "items").mkdir(parents=True, exist_ok=True)
            bulk_import(settings, "items", VECTORS, PARTITIONS, unwatched)

        yield run, imported, states
        server.shutdown()
    assert not list(tmp_path.rglob("*.parquet"))


def test_bulk_import_stages_a_file_for_each_partition(importer):
    run, imported, states = importer
    run("root:secret")
    assert not states
    assert imported["items", "p1"].schema == {"row": pl.Int64, "vector": pl.List(pl.Float32)}
    assert imported["items", "p1"].rows() == list(enumerate(VECTORS.tolist()))[4:]


def test_bulk_import_says_why_it_failed(importer):
    run, _, states = importer
    with pytest.raises(TwotowerError, match="hasn't authenticated"):
        run("wrong")
    states[0] = "Failed"
    with pytest.raises(TwotowerError, match="no space"):
        run("root:secret")
