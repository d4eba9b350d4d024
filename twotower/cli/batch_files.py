"""Batch recommendations from one file to another."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import polars as pl

from twotower.project import Project
from twotower_core.errors import InputError
from twotower_core.runtime.files import atomic
from twotower_core.runtime.parquet import parquet_writer
from twotower_core.runtime.storage import Storage
from twotower_core.spec.signature import Signature
from twotower_features.ingest.loader import read_table
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import spreadsheet_safe

_READERS = {
    "user_id": RawTable.ids,
    "lat": RawTable.numbers,
    "lon": RawTable.numbers,
    "time": RawTable.times,
    "query": RawTable.text,
    "group": RawTable.ids,
    "max_km": RawTable.numbers,
}


def recommend_to_file(
    project: Project, requests: Path, out: Path, k: int, *, only_new: bool, alias: str
) -> int:
    """Write the feeds of a file of requests, all or none, and return how many there were."""
    if out.suffix not in (".parquet", ".csv"):
        raise InputError(f"{out} should end in .parquet or .csv.")
    if out.resolve() == requests.resolve():
        raise InputError(f"{out} holds the requests. Name another file for the feeds.")
    with project.open(alias, "memory") as live:
        frame = _read_requests(requests, live.signature)
        parts = live.recommend_in_parts(frame, k, only_new)
        first = next(parts)
        folder, is_csv = Storage(str(out.parent)), out.suffix == ".csv"
        with (
            _csv_writer(out) if is_csv else parquet_writer(folder, out.name, first.schema) as write
        ):
            for feeds in chain([first], parts):
                write(feeds)
    return frame.height


@contextmanager
def _csv_writer(out: Path) -> Iterator[Callable[[pl.DataFrame], None]]:
    with atomic(out) as draft, draft.open("wb", buffering=0) as file:
        yield lambda rows: spreadsheet_safe(rows).write_csv(file, include_header=not file.tell())


def _read_requests(path: Path, signature: Signature) -> pl.DataFrame:
    features = signature.events.features
    table = read_table(path, ["user_id"], [*list(_READERS)[1:], *features], zone=signature.timezone)
    columns = {name: read(table, name) for name, read in _READERS.items() if name in table}
    columns |= {name: table.feature(name, kind) for name, kind in features.items() if name in table}
    return pl.DataFrame(columns)
