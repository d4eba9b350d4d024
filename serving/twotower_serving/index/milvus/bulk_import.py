"""A Milvus server's bulk import: Parquet files in its own bucket, and a job for each partition."""

import time
from typing import Any

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import requests

from twotower_core.arrays import Floats
from twotower_core.errors import TwotowerError
from twotower_core.runtime.progress import Progress
from twotower_core.settings import Settings
from twotower_serving.index.milvus.partitions import Partitions

_PATIENCE_SECONDS = 3600
# Milvus reads Arrow's plain lists, where Polars would write large ones.
_FILE = pa.schema({"row": pa.int64(), "vector": pa.list_(pa.float32())})


def bulk_import(
    settings: Settings, collection: str, vectors: Floats, partitions: Partitions, progress: Progress
) -> None:
    """Import the vectors and wait for every row. The staged files are always removed."""
    store, bucket = fsspec.url_to_fs(settings.milvus_bucket)
    folder = f"twotower-import/{collection}"
    jobs = {}
    try:
        for partition, rows in partitions:
            key = f"{folder}/{partition}.parquet"
            table = pa.table([rows, list(vectors[rows.start : rows.stop])], schema=_FILE)
            with store.open(f"{bucket}/{key}", "wb") as file:
                pq.write_table(table, file)
            job = {"collectionName": collection, "partitionName": partition, "files": [[key]]}
            jobs[_call(settings, "create", job)["jobId"]] = rows.stop
        for job_id, done in jobs.items():
            _wait_for(settings, job_id)
            progress(done, len(vectors), "importing vectors into Milvus")
    finally:
        if staged := store.find(f"{bucket}/{folder}"):
            store.rm(staged)


def _wait_for(settings: Settings, job_id: str) -> None:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (job := _call(settings, "describe", {"jobId": job_id}))["state"] != "Completed":
        if job["state"] == "Failed" or time.monotonic() > deadline:
            reason = job.get("reason") or f"it is still {job['state']} after an hour"
            raise TwotowerError(f"Milvus's import job {job_id} did not complete: {reason}.")
        time.sleep(0.5)


def _call(settings: Settings, action: str, body: dict[str, Any]) -> Any:
    token = settings.milvus_token
    try:
        reply = requests.post(
            f"{settings.milvus_uri}".rstrip("/") + f"/v2/vectordb/jobs/import/{action}",
            json=body,
            headers={"Authorization": f"Bearer {token}"} if token else {},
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
