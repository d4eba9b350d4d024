"""Parquet files that are too large to hold, or to fetch whole from an object store."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain
from typing import Any

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from polars.io.plugins import register_io_source

from twotower_core.runtime.storage import Storage

_FILES_AT_ONCE = 8


@contextmanager
def parquet_writer(
    storage: Storage, name: str, schema: pl.Schema, metadata: Mapping[str, str] | None = None
) -> Iterator[Callable[[pl.DataFrame], None]]:
    """Yield a function that adds rows. The file is replaced, durably, if the block succeeds."""
    arrow = pl.DataFrame(schema=schema).to_arrow().schema.with_metadata(metadata or {})
    with storage.writing(name) as file, pq.ParquetWriter(file, arrow, compression="lz4") as writer:
        yield lambda rows: writer.write_table(rows.to_arrow().cast(arrow)) if len(rows) else None


def read_footer(storage: Storage, name: str) -> pq.FileMetaData:
    if storage.path:
        return pq.read_metadata(storage.path / name)
    with storage.open(name) as file:
        return pq.read_metadata(file)


def schema_of(footer: pq.FileMetaData) -> pl.Schema:
    return pl.Schema(footer.schema.to_arrow_schema())


def bounds(group: pq.RowGroupMetaData, column: str) -> tuple[Any, Any] | None:
    """The least and the greatest value of a column in a row group, if its statistics tell."""
    chunks = map(group.column, range(group.num_columns))
    found = next((each.statistics for each in chunks if each.path_in_schema == column), None)
    return (found.min, found.max) if found and found.has_min_max else None


def for_each_file[Result](
    storage: Storage, read: Callable[[str], Result], names: Sequence[str]
) -> Iterator[Result]:
    """The results of reading some files, in order. An object store is asked for several at once."""
    if storage.path:
        yield from map(read, names)
        return
    with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
        for start in range(0, len(names), _FILES_AT_ONCE):
            yield from pool.map(read, names[start : start + _FILES_AT_ONCE])


def scan_parquet(
    storage: Storage,
    names: Sequence[str],
    schema: Mapping[str, pl.DataType] | None = None,
    may_match: Callable[[pq.RowGroupMetaData], bool] = lambda _: True,
) -> pl.LazyFrame:
    """The rows of some files, with the columns of `schema` or else of the first file.

    From an object store, only the columns that the query uses are fetched, and only the row groups
    that `may_match` its filter. polars' own client would need settings and errors of its own.
    """
    if folder := storage.path:
        files, extra = [folder / name for name in names], "ignore" if schema else "raise"
        options: dict[str, Any] = {"schema": schema, "extra_columns": extra}
        return pl.scan_parquet(files, glob=False, hive_partitioning=False, **options)
    whole = pl.Schema(schema) if schema else schema_of(read_footer(storage, names[0]))

    def batches(
        columns: list[str] | None, wanted: pl.Expr | None, most: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        def groups(name: str) -> Iterator[pa.Table]:
            with storage.open(name) as file:
                parquet = pq.ParquetFile(file, pre_buffer=True)
                for at in range(parquet.num_row_groups):
                    if may_match(parquet.metadata.row_group(at)):
                        yield parquet.read_row_group(at, columns or whole.names())

        tables: Iterable[pa.Table] = groups(names[0])
        if len(names) > 1:
            tables = chain.from_iterable(for_each_file(storage, lambda n: [*groups(n)], names))
        for table in tables:
            rows = pl.DataFrame(table)[:most]
            most = None if most is None else most - len(rows)
            yield rows if wanted is None else rows.filter(wanted)

    return register_io_source(batches, schema=whole)
