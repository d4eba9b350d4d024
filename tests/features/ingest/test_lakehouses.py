"""Delta tables give their live rows, and a store's passing fault is not the export's."""

import multiprocessing
import subprocess
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import fsspec
import polars as pl
import pytest
from deltalake import DeltaTable, write_deltalake

from tests.features.ingest.exports import read
from tests.services import free_port, program, wait_for_port
from twotower_core.errors import InputError, TwotowerError

ORDERS = pl.DataFrame(
    {
        "user": list("uvwx"),
        "item": list("abcd"),
        "time": "2024-03-04",
        "city": ["New York", None] * 2,
    }
)


def delta_table(path):
    write_deltalake(path, ORDERS.with_columns(_item=pl.lit("other")), partition_by="city")
    DeltaTable(path).delete("item = 'a'")
    DeltaTable(path).update({"item": "'e'"}, predicate="item = 'b'")


def items_at(folder, path):
    reading = read(folder, {"path": path, "features": {"city": "category"}})
    return reading.dataset.events.select("item", "context.city").rows()


LIVE = [("e", None), ("c", "New York"), ("d", None)]


def test_deleted_and_replaced_rows_stay_gone(tmp_path):
    delta_table(tmp_path / "orders")
    assert items_at(tmp_path, "orders") == LIVE
    for part in ("orders/**/*.parquet", "orders/city=New%20York", "."):
        with pytest.raises(InputError, match="has files of a Delta table"):
            items_at(tmp_path, part)


@pytest.mark.parametrize("path", ["orders", "orders/data", "orders/data/*.parquet"])
def test_iceberg_is_refused_by_name(tmp_path, path):
    ORDERS.write_parquet(tmp_path / "orders/data/0.parquet", mkdir=True)
    (tmp_path / "orders/metadata").mkdir()
    (tmp_path / "orders/metadata/v1.metadata.json").write_text("{}")
    with pytest.raises(InputError, match="is an Apache Iceberg table"):
        items_at(tmp_path, path)


@pytest.fixture
def s3_port(monkeypatch):
    """The port at which S3's clients look for their server, and nowhere else."""
    port = free_port()
    variables = {"ENDPOINT_URL": f"http://127.0.0.1:{port}", "REGION": "us-east-1"}
    variables |= {"ACCESS_KEY_ID": "key", "SECRET_ACCESS_KEY": "secret", "MAX_ATTEMPTS": "1"}
    for name, value in (variables | {"EC2_METADATA_DISABLED": "true"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    s3 = fsspec.get_filesystem_class("s3")
    monkeypatch.setattr(s3, "cachable", False)
    monkeypatch.setattr(s3, "retries", 1)
    return port


@contextmanager
def serving(port, answer):
    """An HTTP server whose status, headers and body are a function of the request."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for header in headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        # In a process of its own, as delta-rs holds the interpreter's lock while it waits.
        process = multiprocessing.get_context("fork").Process(target=server.serve_forever)
        process.start()
        try:
            yield
        finally:
            process.kill()


@pytest.mark.slow
def test_a_delta_table_and_a_folder_in_a_bucket(tmp_path, s3_port):
    def from_rclone(request):
        """rclone answers a request for a range with 200, where S3 and delta-rs have 206."""
        with closing(HTTPConnection("127.0.0.1", port)) as connection:
            connection.request(request.command, request.path, headers=request.headers)
            answer = connection.getresponse()
            status = 206 if answer.getheader("Content-Range") else answer.status
            headers = [each for each in answer.getheaders() if each[0] != "Transfer-Encoding"]
            return status, headers, answer.read()

    delta_table(tmp_path / "lake/orders")
    ORDERS.head(1).write_parquet(tmp_path / "lake/daily/1.parquet", mkdir=True)
    port = free_port()
    command = [program("rclone"), "serve", "s3", tmp_path, "--addr", f"127.0.0.1:{port}"]
    with subprocess.Popen(command) as server, serving(s3_port, from_rclone):
        try:
            wait_for_port(port, server)
            assert items_at(tmp_path, "s3://lake/orders") == LIVE
            assert items_at(tmp_path, "s3://lake/daily/") == [("a", "New York")]
        finally:
            server.kill()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "code", "is_final"),
    [(500, "InternalError", False), (503, "SlowDown", False), (403, "AccessDenied", True)],
)
def test_only_a_fault_that_may_pass_is_retried(tmp_path, s3_port, status, code, is_final):
    body = f"<Error><Code>{code}</Code></Error>".encode()
    with (
        serving(s3_port, lambda _: (status, [], body)),
        pytest.raises(TwotowerError, match="Cannot read s3://lake/orders") as raised,
    ):
        items_at(tmp_path, "s3://lake/orders.csv")
    assert isinstance(raised.value, InputError) == is_final
