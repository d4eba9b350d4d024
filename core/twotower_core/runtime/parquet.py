"""Writing a Parquet file that is too large to hold."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from twotower_core.runtime.files import atomic


@contextmanager
def parquet_writer(
    file: Path, schema: pl.Schema, metadata: Mapping[str, str] | None = None
) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that adds rows. The file is replaced, durably, if the block succeeds."""
    arrow = pl.DataFrame(schema=schema).to_arrow().schema.with_metadata(metadata or {})
    with atomic(file) as draft, draft.open("wb") as stream:
        with pq.ParquetWriter(stream, arrow, compression="lz4") as writer:
            yield (
                lambda rows: writer.write_table(rows.to_arrow().cast(arrow)) if len(rows) else None
            )
        stream.flush()
        os.fdatasync(stream)
