"""Bringing a journal along from 0.1.0's spelling of ids, and from SQLite to Redis.

Each change is one transaction, so a kill leaves it either done or to be done again.
"""

import uuid
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

from twotower_core.normalization import normalize_label
from twotower_core.runtime.locks import lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.entries import entry_table, parse_entries
from twotower_features.journal.erasures import ERASED, Erasures
from twotower_features.online import sqlite
from twotower_features.online.database import CLOSED, LIVE_EVENTS, Database, StoreDownError
from twotower_features.online.layout import Layout
from twotower_features.views import repo_folder

_NORMALIZED = "normalized"
_CARRIED = "carried_closures"  # The version that SQLite's closures had when they were copied.


@dataclass(frozen=True)
class Migration:
    spec: Spec
    settings: Settings
    database: Database
    erasures: Erasures

    def run(self) -> None:
        """Normalize the database's ids, and copy what only a SQLite database left behind has."""
        with self._lock():
            self._normalize(self.database)
            if left := self._left_behind():
                self._carry(left)

    def reopen(self, item_ids: list[str]) -> None:
        """Make sure that some items' closures are never copied again."""
        if left := self._left_behind():
            with self._lock():
                left.remove(CLOSED, item_ids)

    def finish(self) -> None:
        """Empty a SQLite database left behind. What a server writes there later is still copied."""
        if left := self._left_behind():
            with self._lock():
                left.change(removed=self._carry(left))
                # Without the closures' version, such a server would store them again.
                for name in {*left.note_names()} - {CLOSED}:
                    left.delete_note(name)
                left.clear_views()

    def _carry(self, left: Database) -> dict[str, list[str]]:
        """Copy a journal, and return its sets."""
        self._normalize(left)
        sets = {name: left.members(name) for name in (LIVE_EVENTS, ERASED, CLOSED)}
        new = {name: {*held} - self.database.among(name, held) for name, held in sets.items()}
        new[LIVE_EVENTS] = self._unerased(new[LIVE_EVENTS])
        version = left.note(CLOSED) or ""
        due = sets[CLOSED] and self.database.note(_CARRIED) != version
        # After a move under 0.1.0, the items have been open ever since.
        if not due or Layout.read(self.database).unkeyed_precision:
            del new[CLOSED]
        notes = {_CARRIED: version, CLOSED: uuid.uuid4().hex} if due else {}
        self.database.change(added=new, notes=notes)
        return sets

    def _normalize(self, database: Database) -> None:
        """Respell the ids of live events, retractions and closures, once."""
        if database.note(_NORMALIZED):
            return
        members = database.members(LIVE_EVENTS)
        entries = {
            member: entry._replace(user=_label(entry.user), item=_label(entry.item)).member
            for member, entry in zip(members, parse_entries(",".join(members)), strict=True)
            if (entry.user, entry.item) != (_label(entry.user), _label(entry.item))
        }
        closed = {item: _label(item) for item in database.members(CLOSED) if item != _label(item)}
        if entries or closed:
            database.change(
                added={LIVE_EVENTS: self._unerased(entries.values()), CLOSED: closed.values()},
                removed={LIVE_EVENTS: entries, CLOSED: closed},
                notes={CLOSED: uuid.uuid4().hex} if closed else {},
            )
        with suppress(StoreDownError):  # A full database can still be read.
            database.set_note(_NORMALIZED, "yes")

    def _unerased(self, members: Iterable[str]) -> set[str]:
        entries = entry_table(list(members))
        return set(entries["member"].filter(~self.erasures.mask(entries["user"])))

    def _left_behind(self) -> sqlite.SqliteDatabase | None:
        file = repo_folder(self.spec, self.settings) / sqlite.FILE
        moved = self.settings.redis_url and file.exists()
        return sqlite.SqliteDatabase(self.spec, self.settings) if moved else None

    def _lock(self) -> BinaryIO:
        return lock(repo_folder(self.spec, self.settings) / "migration.lock")


def _label(stored: str) -> str:
    return normalize_label(stored) or stored
