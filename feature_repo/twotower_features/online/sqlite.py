"""Feast's SQLite tables. With a write-ahead log and short transactions, readers never wait."""

import sqlite3
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any

import orjson

from twotower_core.runtime.locks import lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.online.database import (
    EMPTY,
    FORMAT,
    LIVE_EVENTS,
    Database,
    Feature,
    Notes,
    Sets,
    StoreDownError,
    refuse_newer,
    user_prefix,
)
from twotower_features.online.feast_encoding import entity_key, entity_keys, entity_of, key_prefix
from twotower_features.online.patience import patience
from twotower_features.views import USER_ID, View, all_views, repo_folder

FILE = "online.db"

_ROWS_A_TRANSACTION = 5_000
_WRITER_WAIT_S = 30
_USER_KEY = key_prefix(USER_ID)

# Feast's own table, without its second index on `entity_key`, which the primary key covers.
_VIEW_TABLE = """
    CREATE TABLE IF NOT EXISTS "{}" (
        entity_key BLOB, feature_name TEXT, value BLOB, value_text TEXT, vector_value BLOB,
        event_ts timestamp, created_ts timestamp, PRIMARY KEY (entity_key, feature_name));
"""
_OUR_TABLES = """
    CREATE TABLE IF NOT EXISTS sets (name TEXT, member TEXT, PRIMARY KEY (name, member))
        WITHOUT ROWID;
    CREATE TABLE IF NOT EXISTS notes (name TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID;
"""
_NOTE = "SELECT value FROM notes WHERE name = {}"
_SET_NOTE = "INSERT OR REPLACE INTO notes VALUES (?, ?)"
_REMOVE = "DELETE FROM sets WHERE name = ? AND member = ?"
_CHECKPOINT = "PRAGMA wal_checkpoint(TRUNCATE)"
_BEGINS_WITH = "member >= ?2 AND member < ?2 || x'ff'"  # No UTF-8 text holds that byte.

_SEARCH = """
import mmap, sys
with open(sys.argv[1], "rb") as file:
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    sys.exit(any(content.find(bytes.fromhex(line)) >= 0 for line in sys.stdin))
"""


class SqliteDatabase(Database):
    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._path = repo_folder(spec, settings) / FILE
        self._project = spec.slug
        self._views = all_views(spec)
        self._thread = threading.local()

    def read_users(
        self,
        users: Sequence[str],
        features: tuple[Feature, ...],
        notes: tuple[str, ...],
        most: int = -1,
    ) -> tuple[list[Sequence[Any]], Notes]:
        query = _user_query(self._project, features, notes, most)
        names = [name for _, name in features]
        rows = [
            self._query(query, entity_key(_USER_KEY, user), user_prefix(user), *names)[0]
            for user in users
        ]
        return [row[: -len(notes)] for row in rows], rows[-1][-len(notes) :]

    def create(self, view: View) -> None:
        """Its table stays when the view is dropped, as a reader may be about to query it."""
        self._query(_VIEW_TABLE.format(f"{self._project}_{view.name}"))

    def write(
        self, view: View, ids: Sequence[str], values: Mapping[str, Sequence[bytes]], time: datetime
    ) -> None:
        # Feast reads this number back as a local time, and then calls the result UTC.
        stamp = int(time.astimezone(UTC).replace(tzinfo=None).timestamp())
        names = sorted(values)  # As in the index.
        rows = (f"(?1, {_text(name)}, ?{n}, {stamp})" for n, name in enumerate(names, start=2))
        # For each `bytes`, Python would first search in vain for an adapter.
        columns = (
            map(bytearray, column)
            for column in (entity_keys(view.key, ids), *(values[name] for name in names))
        )
        self._change(
            f"INSERT INTO {self._table(view)} (entity_key, feature_name, value, event_ts)"
            f" VALUES {', '.join(rows)}"
            " ON CONFLICT DO UPDATE SET value = excluded.value, event_ts = excluded.event_ts",
            zip(*columns, strict=True),
        )

    def delete(self, view: View, ids: Sequence[str], features: Sequence[str]) -> None:
        self._change(
            f"DELETE FROM {self._table(view)}"
            f" WHERE entity_key = ? AND feature_name IN ({', '.join(map(_text, features))})",
            zip(entity_keys(view.key, ids)),
        )

    def ids(self, view: View) -> Iterator[str]:
        query = f"SELECT DISTINCT entity_key FROM {self._table(view)} WHERE entity_key > ?"
        query += " ORDER BY entity_key LIMIT ?"
        prefix, last = key_prefix(view.key), b""
        while rows := self._query(query, last, _ROWS_A_TRANSACTION):
            yield from (entity_of(prefix, key) for (key,) in rows)
            (last,) = rows[-1]

    def erase(self, users: Sequence[str]) -> None:
        keys = [entity_key(_USER_KEY, user) for user in users]
        for table in self._tables():
            self._change(f"DELETE FROM {table} WHERE entity_key = ?", zip(keys))
        self._query(_CHECKPOINT)
        # Deleted rows are overwritten, but not the copies that rebalancing left in unused space.
        traces = [key.removeprefix(_USER_KEY) for key in keys]
        if _holds_any(self._path, traces + [user_prefix(user).encode() for user in users]):
            self._rebuild()

    def clear_views(self) -> None:
        """Delete every view's values, and leave no copy of anything that was deleted."""
        for table in self._tables():
            self._change(f"DELETE FROM {table}", [()])
        self._rebuild()

    def change(
        self, *, added: Sets = EMPTY, removed: Sets = EMPTY, notes: Mapping[str, str] = EMPTY
    ) -> None:
        def rows(sets: Sets) -> Iterable[tuple[str, str]]:
            return ((name, member) for name, members in sets.items() for member in members)

        with self._transaction() as connection:
            connection.executemany("INSERT OR IGNORE INTO sets VALUES (?, ?)", rows(added))
            connection.executemany(_REMOVE, rows(removed))
            connection.executemany(_SET_NOTE, notes.items())

    def remove(self, name: str, members: Iterable[str]) -> None:
        rows = ((name, member) for member in members)
        self._change(_REMOVE, rows)

    def members(self, name: str, prefix: str = "") -> list[str]:
        query = f"SELECT member FROM sets WHERE name = ?1 AND {_BEGINS_WITH}"
        return [member for (member,) in self._query(query, name, prefix)]

    def count(self, name: str, first_prefix: str, last_prefix: str) -> int:
        query = "SELECT count(*) FROM sets WHERE name = ? AND member >= ? AND member < ? || x'ff'"
        return int(self._query(query, name, first_prefix, last_prefix)[0][0])

    def among(self, name: str, candidates: Sequence[str]) -> set[str]:
        query = "SELECT member FROM json_each(?) CROSS JOIN sets WHERE name = ? AND member = value"
        return {member for (member,) in self._query(query, orjson.dumps(candidates).decode(), name)}

    def notes(self, names: Sequence[str]) -> Notes:
        return tuple(self._query(_select([_NOTE.format("?")] * len(names)), *names)[0])

    def note_names(self) -> list[str]:
        return [name for (name,) in self._query("SELECT name FROM notes")]

    def delete_note(self, name: str) -> None:
        self._change("DELETE FROM notes WHERE name = ?", [(name,)])

    def set_note(self, name: str, value: str) -> None:
        self._change(_SET_NOTE, [(name, value)])

    def _table(self, view: View) -> str:
        return f'"{self._project}_{view.name}"'

    def _tables(self) -> list[str]:
        """The table of every view: ours, pinned ones and those that others added with Feast."""
        query = """
            SELECT tables.name FROM sqlite_master tables, pragma_table_info(tables.name) columns
            WHERE tables.type = 'table' AND columns.name = 'entity_key'
        """
        return [f'"{name}"' for (name,) in self._query(query)]

    def _query(self, query: str, *parameters: object) -> list[Any]:
        try:
            return self._connection().execute(query, parameters).fetchall()
        except sqlite3.DatabaseError as error:
            raise StoreDownError(f"Cannot read {self._path}: {error}.") from error

    def _change(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        rows = iter(rows)
        while batch := list(islice(rows, _ROWS_A_TRANSACTION)):
            with self._transaction() as connection:
                connection.executemany(statement, batch)

    def _rebuild(self) -> None:
        with self._transaction() as connection:
            connection.executescript(f"VACUUM; {_CHECKPOINT}")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._connection() as connection:
                yield connection
        except sqlite3.DatabaseError as error:
            raise StoreDownError(f"Cannot write to {self._path}: {error}.") from error

    def _connection(self) -> sqlite3.Connection:
        own, wait_s = self._thread, patience(_WRITER_WAIT_S)
        if not hasattr(own, "connection"):
            own.connection = self._connect(wait_s)
        elif own.wait_s != wait_s:
            own.connection.execute(f"PRAGMA busy_timeout = {round(wait_s * 1000)}")
        own.wait_s = wait_s
        connection: sqlite3.Connection = own.connection
        return connection

    def _connect(self, wait_s: float) -> sqlite3.Connection:
        connection = sqlite3.connect(self._path, timeout=wait_s, isolation_level="IMMEDIATE")
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        refuse_newer(found)
        tables = (_VIEW_TABLE.format(f"{self._project}_{view.name}") for view in self._views)
        if not found:
            with lock(self._path.with_name(f"{FILE}.lock")):  # Changing journal modes cannot wait.
                connection.executescript(
                    "PRAGMA page_size = 16384; PRAGMA journal_mode = WAL;"
                    f" BEGIN IMMEDIATE; {_OUR_TABLES} {''.join(tables)}"
                    f" PRAGMA user_version = {FORMAT}; COMMIT;"
                )
        connection.executescript(
            "PRAGMA synchronous = FULL; PRAGMA secure_delete = ON; PRAGMA cache_size = -32768;"
            " PRAGMA journal_size_limit = 67108864;"
        )
        return connection


@cache
def _user_query(
    project: str, features: tuple[Feature, ...], notes: tuple[str, ...], most: int
) -> str:
    """One statement for a user's journal and values and some notes, all of the same moment."""
    live = f"""
        SELECT group_concat(member) FROM (
            SELECT member FROM sets WHERE name = '{LIVE_EVENTS}' AND {_BEGINS_WITH}
            ORDER BY member DESC LIMIT {most})
    """
    values = (
        f'SELECT value FROM "{project}_{view}" WHERE entity_key = ?1 AND feature_name = ?{n}'
        for n, (view, _) in enumerate(features, start=3)
    )
    return _select([live, *values, *(_NOTE.format(f"'{name}'") for name in notes)])


def _select(queries: Iterable[str]) -> str:
    return "SELECT " + ", ".join(f"({query})" for query in queries)


def _holds_any(file: Path, traces: list[bytes]) -> bool:
    """Whether a file may hold some bytes. Opening it in this process would drop SQLite's locks."""
    lines = "\n".join(trace.hex() for trace in traces)
    search = [sys.executable, "-I", "-S", "-c", _SEARCH, str(file)]
    return subprocess.run(search, input=lines, text=True, check=False).returncode != 0


def _text(value: str) -> str:
    """An SQL literal for any text at all."""
    return f"CAST(x'{value.encode().hex()}' AS TEXT)"
