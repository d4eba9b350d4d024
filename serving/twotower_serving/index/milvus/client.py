"""All that is asked of Milvus, Lite or server. A collection maps catalogue rows to vectors."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Self

import grpc
import numpy as np
import pyarrow as pa
from pymilvus import DataType, MilvusClient, MilvusException

from twotower_core.arrays import Floats, Ints
from twotower_core.errors import TwotowerError
from twotower_core.runtime.progress import Progress
from twotower_core.settings import Settings
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.bulk_import import bulk_import
from twotower_serving.index.milvus.partitions import Partitions

_CONNECT_SECONDS, _WORK_SECONDS = 5, 600
_ROWS_AT_ONCE = 2000
# Loopback needs no proxy, and Milvus Lite hangs up on a client that pings as often as pymilvus.
_LITE_CHANNEL = {"grpc.enable_http_proxy": 0, "grpc.keepalive_time_ms": 2**31 - 1}

logging.getLogger("pymilvus").setLevel(logging.CRITICAL)  # It logs a traceback, then raises it.


class MilvusDownError(TwotowerError):
    """Milvus cannot be reached, or refused what it was asked."""


@dataclass(frozen=True)
class Milvus:
    client: MilvusClient
    settings: Settings

    @classmethod
    @contextmanager
    def connect(cls, settings: Settings) -> Iterator[Self]:
        """A client for a block, in which every failure of Milvus is a `MilvusDownError`."""
        with lite.connect(settings) as uri, _translated():
            client = MilvusClient(
                uri,
                token=settings.milvus_token or "",
                timeout=_CONNECT_SECONDS,
                dedicated=True,
                grpc_options={} if settings.milvus_uri else _LITE_CHANNEL,
            )
            with closing(client):
                yield cls(client, settings)

    def has(self, name: str) -> bool:
        return bool(self.client.has_collection(name, timeout=_CONNECT_SECONDS))

    def create(
        self, name: str, vectors: Floats, partitions: Partitions, progress: Progress
    ) -> None:
        """Fill a collection. It is named last, as a killed load leaves a searchable part."""
        draft = _draft_of(name)
        self.client.drop_collection(draft, timeout=_WORK_SECONDS)
        schema = self.client.create_schema()
        schema.add_field("row", DataType.INT64, is_primary=True)
        schema.add_field("vector", DataType.FLOAT_VECTOR, dim=vectors.shape[1])
        self.client.create_collection(draft, schema=schema, timeout=_WORK_SECONDS)
        for partition, _ in partitions:
            self.client.create_partition(draft, partition, timeout=_WORK_SECONDS)

        if self.settings.milvus_uri and self.settings.milvus_bucket:
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), vectors.shape[1])
            table = pa.table({"row": np.arange(len(vectors)), "vector": column})
            batches = ((partition, table[rows.start : rows.stop]) for partition, rows in partitions)
            bulk_import(self.settings, draft, batches, len(vectors), progress)
        else:
            self._insert(draft, vectors, partitions, progress)
        if (stored := self.count(draft)) != len(vectors):
            raise MilvusDownError(f"Milvus kept {stored:,} of {len(vectors):,} item vectors.")

        exact = self.client.prepare_index_params()
        exact.add_index("vector", index_type="FLAT", metric_type="IP")
        self.client.create_index(draft, exact, timeout=_WORK_SECONDS)
        self.client.rename_collection(draft, name, timeout=_WORK_SECONDS)

    def load(self, name: str) -> None:
        self.client.load_collection(name, timeout=_WORK_SECONDS)

    def count(self, name: str) -> int:
        return int(self.client.get_collection_stats(name, timeout=_WORK_SECONDS)["row_count"])

    def drop(self, name: str) -> None:
        for collection in (name, _draft_of(name)):
            self.client.drop_collection(collection, timeout=_WORK_SECONDS)

    def search(
        self, name: str, vector: Floats, partitions: list[str], limit: int, seconds: float
    ) -> tuple[Ints, Floats]:
        """The rows with the largest inner products, and those products."""
        with _translated():
            (hits,) = self.client.search(
                name,
                [vector.tolist()],
                limit=limit,
                partition_names=partitions,
                anns_field="vector",
                search_params={"metric_type": "IP"},
                timeout=seconds,
            )
        return np.array(hits.ids, np.int64), np.array(hits.distances, np.float32)

    def _insert(
        self, name: str, vectors: Floats, partitions: Partitions, progress: Progress
    ) -> None:
        for partition, rows in partitions:
            for start in rows[::_ROWS_AT_ONCE]:
                stop = min(start + _ROWS_AT_ONCE, rows.stop)
                numbered = enumerate(vectors[start:stop].tolist(), start)
                records = [{"row": row, "vector": vector} for row, vector in numbered]
                self.client.insert(name, records, _WORK_SECONDS, partition)
                progress(stop, len(vectors), "loading vectors into Milvus")
        self.client.flush(name, timeout=_WORK_SECONDS)


def _draft_of(name: str) -> str:
    return f"{name}_draft"


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (MilvusException, grpc.RpcError) as error:
        reason = error.message if isinstance(error, MilvusException) else error.details()
        raise MilvusDownError(f"Milvus is not working: {reason}") from None
