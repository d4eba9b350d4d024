"""Opening a user's tables for `init`, with the keys that a spec needs in order to read them."""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import polars as pl

from twotower_core.errors import InputError
from twotower_core.redaction import without_credentials
from twotower_core.spec.tables import Source
from twotower_features.drafting import guesses
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.batches import BatchReader
from twotower_features.ingest.sources.databases import TablesError
from twotower_features.ingest.sources.text import EncodingError

_EVENTS_SAMPLED = 100_000
_TABLES_TRIED = 100
_PASSWORD = re.compile(r"(?:://[^/:@]*:(?=.*@)|[?&]password=)(.*(?=@)|[^&]*)")
_NOT_A_NAME = re.compile(r"[-+$]?\d[\d\W]*([ T][\d\W]+(Z| ?UTC| ?[AP]M)?)?")


@dataclass(frozen=True)
class Opened:
    """A table, or the start of a long one, and what is in doubt about the keys of its source."""

    table: RawTable
    doubts: dict[str, str] = field(default_factory=dict)


def open_tables(events: Source, items: Source | None) -> tuple[Opened, Opened | None]:
    """The order log and the catalogue. In a database, each is chosen if it has no query."""
    try:
        log = _open("events", events)
    except TablesError as error:
        log = _choose("events", events, error, guesses.merit_as_events)
        if items is None:  # The catalogue may well be beside it.
            with suppress(InputError):
                return log, _catalogue(events, log.table)
    return log, _catalogue(items, log.table) if items else None


def keys_of(opened: Opened, folder: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """The keys that say where a table is, for a spec in `folder`, and the doubts about them.

    A password gives way to a variable.
    """
    keys, doubts = opened.table.source.model_dump(exclude_defaults=True), dict(opened.doubts)
    path = keys["path"]
    if (password := _PASSWORD.search(path)) and "${" not in password[0]:
        database = without_credentials(path).rpartition("/")[2]
        variable = re.sub("[^A-Z0-9]+", "_", f"{database}_password".upper()).lstrip("0123456789_")
        keys["path"] = path[: password.start(1)] + f"${{{variable}}}" + path[password.end(1) :]
        os.environ[variable] = unquote(password[1])  # For the trial of the draft.
        doubts["path"] = f"the password is not kept here. Set `{variable}` to it."
    elif local := re.fullmatch(r"(?:(?:sqlite|duckdb):///)?((?!\$\{|~|.*://).*)", path):
        keys["path"] = os.path.relpath(Path(local[1]).absolute(), folder)
    return keys, doubts


def _catalogue(items: Source, events: RawTable) -> Opened:
    def merit(table: RawTable) -> float:
        is_log = table.source == events.source
        return 0 if is_log else guesses.merit_as_catalogue(table, events)

    try:
        return _open("items", items)
    except TablesError as error:
        return _choose("items", items, error, merit)


def _choose(
    key: str, source: Source, database: TablesError, merit: Callable[[RawTable], float]
) -> Opened:
    merits = {}
    for name, sql in list(database.tables.items())[:_TABLES_TRIED]:
        with suppress(InputError):  # It is empty, or is not this login's to read.
            merits[name] = merit(_read(key, source.model_copy(update={"sql": sql}), rows=1))
    if not any(merits.values()):
        raise InputError(f"No table looks like the {key}. {database}")
    best = max(merits, key=merits.__getitem__)
    opened = _open(key, source.model_copy(update={"sql": database.tables[best]}))
    return replace(opened, doubts={"sql": f"`{best}` looks most like the table of {key}."})


def _open(key: str, source: Source) -> Opened:
    rows = _EVENTS_SAMPLED if key == "events" else None
    try:
        first = next(BatchReader(Path.cwd()).read(key, source, guesses.USUAL_NAMES), None)
        if first and not source.header and any(map(_NOT_A_NAME.fullmatch, first.header[1:])):
            names = tuple(f"column_{at}" for at in range(1, len(first.header) + 1))
            doubt = "the first row looks like data, not names. Name the columns here and below."
            with suppress(InputError):  # Only a sheet can lack a header.
                return _amended(key, source, "header", names, doubt)
        return Opened(_read(key, source, rows))
    except EncodingError as error:
        if source.encoding or not error.likely:
            raise
        doubt = "the file is not UTF-8. This is the usual alternative: check that names read well."
        return _amended(key, source, "encoding", error.likely, doubt)


def _amended(key: str, source: Source, name: str, value: Any, doubt: str) -> Opened:
    opened = _open(key, source.model_copy(update={name: value}))
    return replace(opened, doubts=opened.doubts | {name: doubt})


def _read(key: str, source: Source, rows: int | None) -> RawTable:
    """Every column of a table, up to the batch that makes so many rows."""
    batches, count = [], 0
    for batch in BatchReader(Path.cwd()).read(key, source, guesses.USUAL_NAMES, everything=True):
        batches.append(batch)
        count += batch.rows.height
        if rows and count >= rows:
            break
    table = Loader(Path.cwd()).stack(key, source, batches).settle()
    return table.keep(pl.int_range(len(table), eager=True) < _EVENTS_SAMPLED) if rows else table
