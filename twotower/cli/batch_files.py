"""From a file of requests to one of feeds or of vectors."""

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

type _Readers = dict[str, Callable[[RawTable, str], pl.Series]]

_READERS: _Readers = {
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
    _check_output(out, requests, ".parquet", ".csv")
    with project.open(alias, "memory") as live:
        frame = _read_requests(requests, live.signature, ["user_id"], _READERS)
        _write(live.recommend_in_parts(frame, k, only_new), out)
    return frame.height


def embed_to_file(project: Project, requests: Path, out: Path, version: str) -> tuple[int, int]:
    """Write the vectors of a file of requests, all or none. Gives their number, and the learned."""
    _check_output(out, requests, ".parquet")
    number = project.version_number(version)
    # Where the manifest is unreadable, loading the release says why.
    signature = project.registry.signature(number) or project.registry.load(number).signature
    readers = _READERS | {"item_id": RawTable.ids}
    frame = _read_requests(requests, signature, ["user_id", "time"], readers)
    _write(project.embed_in_parts(frame, number), out)
    return frame.height, int(pl.read_parquet(out, columns=["learned"], glob=False)["learned"].sum())


def _check_output(out: Path, requests: Path, *suffixes: str) -> None:
    if out.suffix not in suffixes:
        raise InputError(f"{out} should end in {' or '.join(suffixes)}.")
    if out.resolve() == requests.resolve():
        raise InputError(f"{out} holds the requests. Name another file for the answers.")


def _write(parts: Iterator[pl.DataFrame], out: Path) -> None:
    first, folder, is_csv = next(parts), Storage(str(out.parent)), out.suffix == ".csv"
    with _csv_writer(out) if is_csv else parquet_writer(folder, out.name, first.schema) as write:
        for rows in chain([first], parts):
            write(rows)


@contextmanager
def _csv_writer(out: Path) -> Iterator[Callable[[pl.DataFrame], None]]:
    with atomic(out) as draft, draft.open("wb", buffering=0) as file:
        yield lambda rows: spreadsheet_safe(rows).write_csv(file, include_header=not file.tell())


def _read_requests(
    path: Path, signature: Signature, required: list[str], readers: _Readers
) -> pl.DataFrame:
    features = signature.events.features
    optional = [name for name in (*readers, *features) if name not in required]
    table = read_table(path, required, optional, zone=signature.timezone)
    columns = {name: read(table, name) for name, read in readers.items() if name in table}
    columns |= {name: table.feature(name, kind) for name, kind in features.items() if name in table}
    return pl.DataFrame(columns)
