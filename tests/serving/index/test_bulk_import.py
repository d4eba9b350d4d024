"""Bulk import against a stand-in for its API, since no server that has one can be had here."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from twotower_core.errors import TwotowerError
from twotower_core.settings import Settings
from twotower_serving.index.milvus import bulk_import as module

VECTORS = pa.FixedSizeListArray.from_arrays(np.arange(80, dtype=np.float32), 2)
TABLE = pa.table({"row": np.arange(40), "cell": np.arange(40) // 4, "vector": VECTORS})


class Server(HTTPServer):
    """The import API of Milvus's REST reference. A job reads its files when it is last polled."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.store = MemoryFileSystem(skip_instance_cache=True)
        self.jobs, self.unfinished, self.imported = [], set(), {}
        self.most_unfinished, self.failure = 0, None

    def create(self, job):
        self.unfinished.add(len(self.jobs))
        self.most_unfinished = max(self.most_unfinished, len(self.unfinished))
        self.jobs.append(job | {"state": "Pending"})
        return {"jobId": str(len(self.jobs) - 1)}

    def describe(self, body):
        job = self.jobs[int(body["jobId"])]
        if job["state"] == "Pending":
            job["state"] = "Importing"
        elif self.failure:
            job.update(state="Failed", reason=self.failure)
        else:
            job["state"] = "Completed"
            self.unfinished.remove(int(body["jobId"]))
            where = job["dbName"], job["collectionName"], job["partitionName"]
            for (key,) in job["files"]:
                table = pq.read_table(pa.BufferReader(self.store.cat(f"/milvus/{key}")))
                assert table.schema.field("vector").type == pa.list_(pa.float32())
                self.imported.setdefault(where, []).extend(table.to_pylist())
        return job

    def run(self, batches, uri="http://{}", token="root:secret", bucket="memory://milvus"):
        """Import, and return the progress that was reported."""
        uri, seen = uri.format(f"127.0.0.1:{self.server_port}"), []
        settings = Settings(milvus_uri=uri, milvus_token=token, milvus_bucket=bucket)
        module.bulk_import(settings, "items", batches, 40, lambda *step: seen.append(step[:2]))
        return seen


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["Authorization"] != "Bearer root:secret":
            reply = {"code": 1800, "message": "user hasn't authenticated"}
        else:
            assert self.headers["DB-Name"] == body["dbName"]
            action = getattr(self.server, self.path.removeprefix("/v2/vectordb/jobs/import/"))
            reply = {"code": 0, "data": action(body)}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(module, "_POLL_SECONDS", 0)
    with Server() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()
    assert server.store.find("/milvus") == []


def test_neighbours_of_one_partition_share_a_job_up_to_its_limit(server, monkeypatch):
    monkeypatch.setattr(module, "_FILES_IN_A_JOB", 2)
    batches = [("a", TABLE[:4]), ("empty", TABLE[:0])]
    batches += [(None, TABLE[start : start + 12]) for start in (4, 16, 28)]
    assert server.run(batches) == [(4, 40), (28, 40), (40, 40)]
    assert server.imported == {
        ("default", "items", "a"): TABLE[:4].to_pylist(),
        ("default", "items", ""): TABLE[4:].to_pylist(),
    }


@pytest.mark.parametrize(
    "given",
    [
        {"uri": "http://{}/shop"},
        {"uri": "tcp://root:secret@{}/shop/", "token": None},
        {"uri": "http://root:outdated@{}/shop", "bucket": "memory://milvus/a/prefix/"},
    ],
)
def test_a_database_and_login_in_the_uri_and_a_prefix_in_the_bucket_are_used(server, given):
    server.run([("a", TABLE)], **given)
    assert server.imported == {("shop", "items", "a"): TABLE.to_pylist()}


@pytest.mark.slow
def test_many_partitions_leave_the_servers_queue_to_others(server):
    server.run((f"p{row}", TABLE[row : row + 1]) for row in range(40))
    assert (len(server.imported), server.most_unfinished) == (40, 16)


def test_a_failure_says_why(server):
    with pytest.raises(TwotowerError, match="hasn't authenticated"):
        server.run([("a", TABLE)], token="wrong")
    server.failure = "no space"
    with pytest.raises(TwotowerError, match="no space"):
        server.run([("a", TABLE)])
