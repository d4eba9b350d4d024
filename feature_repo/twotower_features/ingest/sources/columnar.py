"""Parquet, Arrow, ORC and Avro files."""

from collections.abc import Iterator
from pathlib import Path

import polars as pl
import pyarrow.parquet as pq

from twotower_features.ingest.sources.grid import BATCH_ROWS, Grid, numbered


def parquet_grids(path: Path) -> Iterator[Grid]:
    with pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
        if instants := [each.path for each in file.schema if each.physical_type == "INT96"]:
            # Spark's and Hive's times are in UTC, and may lie beyond what nanoseconds can hold.
            frames = (pl.DataFrame(batch) for batch in file.iter_batches(BATCH_ROWS // 8))
            in_utc = pl.selectors.datetime() & pl.selectors.by_name(instants, require_all=False)
            yield from numbered(
                each.with_columns(in_utc.dt.replace_time_zone("UTC")) for each in frames
            )
            return
        groups = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
    table, start, end = pl.scan_parquet(path, glob=False, hive_partitioning=False), 0, 0
    for at, rows in enumerate(groups or [0], 1):  # Whole groups, so that none is decoded twice.
        end += rows
        if end - start >= BATCH_ROWS or at >= len(groups):
            yield Grid.of(table.slice(start, end - start), start + 1)
            start = end


def arrow_grids(path: Path) -> Iterator[Grid]:
    import pyarrow as pa

    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        yield from numbered(
            pl.DataFrame(reader.get_batch(at)) for at in range(reader.num_record_batches)
        )


def orc_grids(path: Path) -> Iterator[Grid]:
    from pyarrow import orc

    file = orc.ORCFile(str(path))
    yield from numbered(pl.DataFrame(file.read_stripe(at)) for at in range(file.nstripes))


def avro_grids(path: Path) -> Iterator[Grid]:
    yield Grid.of(pl.read_avro(path).lazy())
