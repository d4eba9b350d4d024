"""All that is asked of Milvus, Lite or server. A collection maps catalogue rows to vectors."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Self

import grpc
import numpy as np
import pyarrow as pa
from pymilvus import DataType, MilvusClient, MilvusException

from twotower_core.arrays import Floats, Ints
from twotower_core.errors import TwotowerError
from twotower_core.runtime.locks import check_leases
from twotower_core.runtime.progress import Progress
from twotower_core.settings import Settings
from twotower_serving.index.lists import Lists
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.bulk_import import bulk_import
from twotower_serving.index.milvus.layout import LIST, ROW, VECTOR, Layout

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
        """Whether a collection exists. Milvus Lite first reads all of it from disk."""
        return bool(self.client.has_collection(name, timeout=_WORK_SECONDS))

    def layout_for(self, lists: Lists) -> Layout:
        version = self.client.get_server_version(timeout=_CONNECT_SECONDS)
        return Layout.suiting(lists, lite=str(version).startswith("milvus_lite"))

    def create(
        self, name: str, vectors: Floats, lists: Lists, layout: Layout, progress: Progress
    ) -> None:
        """Fill a collection. It is named last, as a killed load leaves a searchable part."""
        draft = _draft_of(name)
        self.client.drop_collection(draft, timeout=_WORK_SECONDS)
        schema, indexes = self.client.create_schema(), self.client.prepare_index_params()
        schema.add_field(ROW, DataType.INT64, is_primary=True)
        schema.add_field(VECTOR, DataType.FLOAT_VECTOR, dim=vectors.shape[1])
        indexes.add_index(VECTOR, index_type="FLAT", metric_type="IP")
        if layout.is_filtered:
            schema.add_field(LIST, DataType.INT32)
            indexes.add_index(LIST, index_type="STL_SORT")
        self.client.create_collection(
            draft,
            schema=schema,
            consistency_level="Eventually",  # It never changes, so a search need not wait.
            timeout=_WORK_SECONDS,
        )
        for partition in layout.partitions(np.arange(len(lists))):
            self.client.create_partition(draft, partition, timeout=_WORK_SECONDS)

        batches = layout.batches(lists, vectors)
        if self.settings.milvus_uri and self.settings.milvus_bucket:
            bulk_import(self.settings, draft, batches, len(vectors), progress)
        else:
            self._insert(draft, batches, len(vectors), progress)
        if (stored := self.count(draft)) != len(vectors):
            raise MilvusDownError(f"Milvus kept {stored:,} of {len(vectors):,} item vectors.")
        self.client.create_index(draft, indexes, timeout=_WORK_SECONDS)
        check_leases()
        self.client.rename_collection(draft, name, timeout=_WORK_SECONDS)

    def load(self, name: str) -> None:
        """Make a collection searchable, unless it is."""
        if self.client.get_load_state(name, timeout=_WORK_SECONDS)["state"].name != "Loaded":
            self.client.load_collection(name, timeout=_WORK_SECONDS)

    def count(self, name: str) -> int:
        return int(self.client.get_collection_stats(name, timeout=_WORK_SECONDS)["row_count"])

    def drop(self, name: str) -> None:
        for collection in (name, _draft_of(name)):
            self.client.drop_collection(collection, timeout=_WORK_SECONDS)

    def search(
        self, name: str, layout: Layout, lists: Ints, vector: Floats, limit: int, seconds: float
    ) -> tuple[Ints, Floats]:
        """The rows of some lists that have the largest inner products, and those products."""
        with _translated():
            (hits,) = self.client.search(
                name,
                [vector.tolist()],
                filter=layout.filter(lists),
                limit=limit,
                partition_names=layout.partitions(lists),
                anns_field=VECTOR,
                search_params={"metric_type": "IP"},
                timeout=seconds,
            )
        return np.array(hits.ids, np.int64), np.array(hits.distances, np.float32)

    def _insert(
        self, name: str, batches: Iterable[tuple[str, pa.Table]], total: int, progress: Progress
    ) -> None:
        done = 0
        for partition, table in batches:
            for rows in table.to_batches(_ROWS_AT_ONCE):
                self.client.insert(name, rows.to_pylist(), _WORK_SECONDS, partition)
                done += len(rows)
                progress(done, total, "loading vectors into Milvus")
        self.client.flush(name, timeout=_WORK_SECONDS)


def _draft_of(name: str) -> str:
    return f"{name}_draft"


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (MilvusException, grpc.RpcError) as error:
        refusal = error if isinstance(error, grpc.RpcError) else error.__cause__
        if isinstance(refusal, grpc.RpcError) and _is_about_login(refusal):
            raise MilvusDownError(
                "Milvus refused the login. TWOTOWER_MILVUS_TOKEN should be its API key, or "
                "USER:PASSWORD."
            ) from None
        reason = error.message if isinstance(error, MilvusException) else error.details()
        raise MilvusDownError(f"Milvus is not working: {reason}") from None


def _is_about_login(error: grpc.RpcError) -> bool:
    """Whether a call failed for its token. Older servers say so only in words."""
    return error.code() == grpc.StatusCode.UNAUTHENTICATED or "auth" in (error.details() or "")
