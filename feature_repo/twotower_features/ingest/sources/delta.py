"""Delta tables, through delta-rs."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import polars as pl

from twotower_core.errors import InputError, TwotowerError
from twotower_features.ingest.sources.complaints import without_cells
from twotower_features.ingest.sources.grid import BATCH_ROWS, NO_ROWS, Grid, numbered
from twotower_features.ingest.sources.headers import squashed

if TYPE_CHECKING:
    from deltalake import DeltaTable

# One stream, so that the rows come in the same order each time.
_SCAN = {
    "datafusion.execution.batch_size": str(BATCH_ROWS // 4),
    "datafusion.execution.target_partitions": "1",
}
_MAY_PASS = r"(?i)\b50\d\b|\b429\b|slow ?down|time(d )?out|error sending request|retries"


def delta_version(location: str, name: str) -> str:
    """What changes with each commit to the table."""
    with _opened(location, name) as table:
        return f"{table.metadata().id} {table.version()}"


def delta_grids(location: str, name: str, wanted: Collection[str] | None) -> Iterator[Grid]:
    """The rows of the table's newest version, with only the `wanted` columns if it has them all."""
    with _opened(location, name) as table:
        tops = {squashed(each.partition(".")[0]) for each in wanted or ()}
        columns = [field.name for field in table.schema().fields if squashed(field.name) in tops]
        has_all = tops and tops == set(map(squashed, columns))
        reader = table.scan(columns if has_all else None, session_config=_SCAN)
        yield Grid.of(pl.LazyFrame(schema=pl.Schema(reader.schema)), NO_ROWS)
        yield from numbered(map(pl.DataFrame, reader))


@contextmanager
def _opened(location: str, name: str) -> Iterator[DeltaTable]:
    try:
        import deltalake
    except ImportError:
        raise InputError(f"{name} is a Delta table, which needs the `delta` extra.") from None
    endpoint = os.environ.get("AWS_ENDPOINT_URL", "")
    options = {"allow_http": "true"} if endpoint.startswith("http://") else None
    try:
        yield deltalake.DeltaTable(location, storage_options=options if "://" in location else None)
    except Exception as error:  # Those of the stream have no class of their own.
        if re.search(_MAY_PASS, str(error)):
            raise TwotowerError(f"Cannot read {name} for now: {error}") from None
        raise InputError(f"Cannot read the Delta table {name}: {without_cells(error)}") from None
