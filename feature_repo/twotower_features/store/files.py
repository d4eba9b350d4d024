"""The store's files. Each is written once, under a new name that begins with its commit."""

import io
import uuid

import polars as pl

from twotower_core.runtime.storage import Storage

_ROW_GROUP = 1 << 17


def new_name(commit: int, suffix: str) -> str:
    return f"{commit}-{uuid.uuid4().hex[:12]}.{suffix}"


def commit_of(name: str) -> str:
    return name.partition("-")[0]


def save(storage: Storage, commit: int, rows: pl.DataFrame) -> str:
    """Write a table, and give its name."""
    content, name = io.BytesIO(), new_name(commit, "parquet")
    rows.write_parquet(content, compression="lz4", row_group_size=_ROW_GROUP)
    storage.write(name, content.getbuffer())
    return name


def scan(storage: Storage, name: str) -> pl.LazyFrame:
    return pl.scan_parquet(storage.path_or_content(name), glob=False, hive_partitioning=False)


def load(storage: Storage, name: str | None) -> pl.DataFrame:
    """A table, or one with no columns for no name."""
    return scan(storage, name).collect() if name else pl.DataFrame()
