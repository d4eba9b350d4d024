"""A Milvus server's bulk import: Parquet files in its own bucket, and jobs that read them."""

import posixpath
import time
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import itemgetter
from typing import Any
from urllib.parse import urlsplit

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import requests
from pymilvus.client.connection_manager import ConnectionConfig

from twotower_core.errors import TwotowerError
from twotower_core.runtime.progress import Progress
from twotower_core.runtime.storage import make_folder, remove_folder
from twotower_core.settings import Settings

_PATIENCE_SECONDS, _POLL_SECONDS = 3600, 0.5
# By default a server takes 1,024 files in a job, and 1,024 unfinished jobs from all its users.
_FILES_IN_A_JOB, _JOBS_AT_ONCE = 256, 16


def bulk_import(
    settings: Settings,
    collection: str,
    batches: Iterable[tuple[str | None, pa.Table]],
    total_rows: int,
    progress: Progress,
) -> None:
    """Import the batches and wait for every row. The staged files are always removed.

    A batch is a partition's name, or None to let Milvus choose, and a table of the collection's
    columns. Each becomes a file, and neighbours of one partition share a job.
    """
    staging = _Staging(f"{settings.milvus_bucket}", collection)
    unfinished: deque[tuple[str, int]] = deque()  # A job, and the rows staged up to its end.

    def wait_until_left(jobs: int) -> None:
        while len(unfinished) > jobs:
            job_id, rows = unfinished.popleft()
            _wait_for(settings, job_id)
            progress(rows, total_rows, "importing vectors into Milvus")

    try:
        for partition, files in _staged_jobs(staging, batches):
            wait_until_left(_JOBS_AT_ONCE - 1)
            job = {"collectionName": collection, "partitionName": partition or "", "files": files}
            unfinished.append((_call(settings, "create", job)["jobId"], staging.rows))
        wait_until_left(0)
    finally:
        staging.clear()


class _Staging:
    """A collection's folder in the bucket, whose address may go on to name a prefix."""

    def __init__(self, bucket: str, collection: str) -> None:
        folder, address = f"twotower-import/{collection}", urlsplit(bucket)
        self._store, self._path = fsspec.url_to_fs(f"{bucket.rstrip('/')}/{folder}")
        self._key = posixpath.join(address.path.strip("/") if address.netloc else "", folder)
        self.rows = 0
        make_folder(self._store, self._path)

    def write(self, table: pa.Table) -> str:
        """Stage a table, and return its key from the bucket's root, as Milvus wants it."""
        name = f"{self.rows}.parquet"
        plain = pa.field("vector", pa.list_(pa.float32()))  # The list that Milvus reads.
        schema = table.schema.set(table.schema.get_field_index("vector"), plain)
        with self._store.open(f"{self._path}/{name}", "wb") as file:
            pq.write_table(table.cast(schema), file)
        self.rows += len(table)
        return f"{self._key}/{name}"

    def clear(self) -> None:
        remove_folder(self._store, self._path)


def _staged_jobs(
    staging: _Staging, batches: Iterable[tuple[str | None, pa.Table]]
) -> Iterator[tuple[str | None, list[list[str]]]]:
    """Each job's partition and files, which are staged only when the job is asked for."""
    for partition, neighbours in groupby(batches, itemgetter(0)):
        staged = ([staging.write(table)] for _, table in neighbours if len(table))
        while files := list(islice(staged, _FILES_IN_A_JOB)):
            yield partition, files


def _wait_for(settings: Settings, job_id: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (job := _call(settings, "describe", {"jobId": job_id}))["state"] != "Completed":
        if job["state"] == "Failed" or time.monotonic() > deadline:
            reason = job.get("reason") or f"it is still {job['state']} after an hour"
            raise TwotowerError(f"Milvus's import job {job_id} did not complete: {reason}.")
        time.sleep(_POLL_SECONDS)


def _call(settings: Settings, action: str, body: dict[str, Any]) -> Any:
    """Call the REST API with the address, database and login that pymilvus reads from the URI."""
    server = ConnectionConfig.from_uri(settings.milvus_uri, token=settings.milvus_token)
    scheme = "https" if urlsplit(server.uri).scheme == "https" else "http"
    database = server.db_name or "default"
    login = {"Authorization": f"Bearer {server.token}"} if server.token else {}
    try:
        reply = requests.post(
            f"{scheme}://{server.address}/v2/vectordb/jobs/import/{action}",
            json=body | {"dbName": database},
            headers=login | {"DB-Name": database},  # Privileges are checked against the header.
            timeout=60,
        ).json()
    except requests.RequestException as error:
        raise TwotowerError(
            f"Milvus's import API did not answer ({type(error).__name__}). "
            "Unset TWOTOWER_MILVUS_BUCKET to insert the vectors instead."
        ) from None
    if reply["code"] != 0:
        raise TwotowerError(f"Milvus refused the import: {reply['message']}")
    return reply["data"]
