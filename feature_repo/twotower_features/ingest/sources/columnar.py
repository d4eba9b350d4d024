"""Parquet, Arrow, ORC and Avro files."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from twotower_features.ingest.sources.grid import BATCH_ROWS, Grid, numbered


def parquet_grids(path: Path) -> Iterator[Grid]:
    with pq.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
        # Spark's and Hive's times are in UTC, and may lie beyond what nanoseconds can hold.
        instants = {each.path for each in file.schema if each.physical_type == "INT96"}
        schema = _in_utc(file.schema_arrow, instants)
        if instants or re.search(r"tz=[-+]", str(file.schema_arrow)):
            batches = file.iter_batches(BATCH_ROWS // 8)
            yield from numbered(pl.DataFrame(each.cast(schema)) for each in batches)
            return
        groups = [file.metadata.row_group(at).num_rows for at in range(file.num_row_groups)]
    table, start, end = pl.scan_parquet(path, glob=False, hive_partitioning=False), 0, 0
    for at, rows in enumerate(groups or [0], 1):  # Whole groups, so that none is decoded twice.
        end += rows
        if end - start >= BATCH_ROWS or at >= len(groups):
            yield Grid.of(table.slice(start, end - start), start + 1)
            start = end


def arrow_grids(path: Path) -> Iterator[Grid]:
    with pa.OSFile(str(path)) as file:
        reader = pa.ipc.open_file(file)
        batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from numbered(pl.DataFrame(each.cast(_in_utc(each.schema))) for each in batches)


def orc_grids(path: Path) -> Iterator[Grid]:
    from pyarrow import orc

    file = orc.ORCFile(str(path))
    yield from numbered(pl.DataFrame(file.read_stripe(at)) for at in range(file.nstripes))


def avro_grids(path: Path) -> Iterator[Grid]:
    yield Grid.of(pl.read_avro(path).lazy())


def _in_utc(
    fields: Iterable[pa.Field], instants: Collection[str] = (), path: str = ""
) -> pa.Schema:
    """The fields with UTC for any zone, as polars knows none such as +05:30."""

    def converted(field: pa.Field) -> pa.Field:
        kind, name = field.type, path + field.name
        if pa.types.is_struct(kind):
            return field.with_type(pa.struct(_in_utc(kind, instants, f"{name}.")))
        is_instant = pa.types.is_timestamp(kind) and (kind.tz or name in instants)
        return field.with_type(pa.timestamp(kind.unit, "UTC")) if is_instant else field

    return pa.schema(map(converted, fields))
