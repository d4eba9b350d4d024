"""Bringing one view up to date, online and offline, by writing only the rows that changed.

The offline files say what changed. The database keeps a checksum of what it holds, and when that
is not the offline store's (after a crash, or on a new or emptied database) every row is rewritten.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial, reduce
from operator import xor

import polars as pl
from pydantic import BaseModel

from twotower_core.runtime.locks import check_leases
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import hold
from twotower_features.materialization.changes import (
    Basis,
    Changes,
    Computation,
    changes,
    checksum_of,
)
from twotower_features.offline import OfflineStore, OfflineTable
from twotower_features.online.connection import open_database
from twotower_features.online.database import Database, StoreDownError
from twotower_features.online.feast_encoding import encode
from twotower_features.repository import repo_storage
from twotower_features.user_ranges import UserRange
from twotower_features.views import DIGEST, OFFLINE, View

NEWEST_EVENT = "newest_event"  # A note: the time of the newest event that is online.

_CLOCK_SKEW, _LONGEST_RUN = timedelta(minutes=5), timedelta(days=1)
_ROWS_ENCODED_AT_ONCE = 25_000
_USERS_A_COPY = 1_000


class _ViewState(BaseModel):
    """The database's note on a view."""

    time: datetime
    features: list[str]
    checksum: int | None  # None while it is being written.
    basis: Basis | None = None
    snapshot: int | None = None  # The offline store's last, when the two were alike.


@dataclass
class Writer:
    repo: Storage
    database: Database
    _first_note: str | None = None

    @cached_property
    def offline(self) -> OfflineStore:
        return OfflineStore(self.repo / OFFLINE)

    def note(self, name: str, value: str) -> None:
        """Set a note, unless the database has lost our first, and so the writes since."""
        if self._first_note and self.database.note(self._first_note) is None:
            raise StoreDownError("The online store was emptied while it was written. Run again.")
        check_leases()
        self.database.set_note(name, value)
        self._first_note = self._first_note or name

    def is_newest(self, view: View, time: datetime) -> bool:
        """Whether an update at this time goes online: none with a later time has been begun.

        One that is stamped ahead of the clock was made under a wrong clock. It gives way to an
        update of the last day, unless that would take events offline, as a slow clock's would.
        """
        held, now = self._held(view), datetime.now(UTC)
        if held is None or held.time <= time:
            return True
        if held.time <= now + _CLOCK_SKEW or time < now - _LONGEST_RUN:
            return False
        newest_event = self.database.note(NEWEST_EVENT)
        return not newest_event or datetime.fromisoformat(newest_event) < time

    def basis(self, view: View, time: datetime) -> tuple[Basis, datetime] | None:
        """What a view was last made from and when, if an update at this time may build on that."""
        held = self._held(view)
        if not (held and held.basis and held.checksum is not None and held.time <= time):
            return None
        is_alike = held.snapshot == self.offline.table(view).last_snapshot
        return (held.basis, held.time) if is_alike else None

    def update(
        self,
        computation: Computation,
        time: datetime,
        online: bool,
        progress: Progress = unwatched,
        *,
        copy_to: Callable[[Changes], None] | None = None,
    ) -> int:
        """Give a view its values from `time` on, and return how many entities were written.

        `copy_to` is given every row, changed or not.
        """
        view, ranges = computation.view, computation.ranges
        table, held = self.offline.table(view), self._held(view)
        if online and held and held.time > time:  # See `is_newest`.
            table.discard_after(max(time, datetime.now(UTC)))
            held = _ViewState(time=time, features=held.features, checksum=None)
        table.conform()
        if computation.is_partial and held and held.checksum is not None:
            checksum = held.checksum
        else:
            checksum = reduce(
                xor, (checksum_of(each[DIGEST]) for each in table.digests(time, ranges))
            )
        rewrite = online and (held is None or held.checksum != checksum)
        begun = rewrite
        if rewrite:
            self._begin(view, held, time)
        has_strays = rewrite and view.features and any(self.database.ids(view))

        before = zip(ranges, table.digests(time, ranges), strict=True)
        calls = ((digests, ids, *computation.inputs(ids)) for ids, digests in before)
        compute = partial(changes, computation.rows, rewrite or bool(copy_to))
        created, written = table.new_snapshot(), 0
        for done, found in enumerate(computation.executor(compute, calls), 1):
            if len(touched := pl.concat([found.ids.filter(found.changed), found.removed])):
                table.pin(touched, time, held.time if held else time, created)
                if online and not begun:
                    self._begin(view, held, time)
                    begun = True
                self._append(table, found, time, created)
            if online:
                self._write(view, found, time, rewrite)
            if copy_to:
                copy_to(found)
            checksum ^= found.checksum
            written += len(found.ids) + len(found.removed) if rewrite else len(touched)
            progress(done, len(ranges), view.name)
        if has_strays:
            self._delete_strays(table, time)
        if online:
            self._note(view, time, view.features, checksum, computation.basis)
        return written

    def erase(self, view: View, entities: Sequence[str]) -> None:
        """Remove some entities' offline rows, after the database has lost their values."""
        table, held = self.offline.table(view), self._held(view)
        if not (held and held.checksum is not None and table.exists()):
            table.erase(entities)
            return
        basis = self.basis(view, held.time)
        (theirs,) = table.digests(held.time, [UserRange.of(pl.Series(entities))])
        checksum = held.checksum ^ checksum_of(theirs[DIGEST])
        self._note(view, held.time, held.features, checksum)
        table.erase(entities)
        self._note(view, held.time, held.features, checksum, basis and basis[0])

    def copy(self, source: View, target: View) -> None:
        """Give one user view the online values of another, whatever features that has."""
        self.drop(target)
        self.database.create(target)
        if not (held := self._held(source)):
            return
        self._note(target, held.time, held.features, None)
        features = tuple((source.name, name) for name in held.features)
        for users in self.database.pages(source, _USERS_A_COPY):
            rows, _ = self.database.read_users(users, features, (source.name,))
            found = {
                user: [value or b"" for value in values]
                for user, (_, *values) in zip(users, rows, strict=True)
                if any(values)
            }
            if found:
                columns = dict(zip(held.features, zip(*found.values(), strict=True), strict=True))
                check_leases()
                self.database.write(target, list(found), columns, held.time)

    def drop(self, view: View) -> None:
        """Remove a view, online and offline."""
        if held := self._held(view):
            self._note(view, held.time, held.features, None)
            self._clear(view, held.features)
            self.database.delete_note(view.name)
        self.offline.table(view).drop()

    def _begin(self, view: View, held: _ViewState | None, time: datetime) -> None:
        """Mark the view as being written, and drop the features that it no longer has."""
        retired = [name for name in held.features if name not in view.features] if held else []
        self.database.create(view)
        self._note(view, time, [*view.features, *retired], None)
        if retired:
            self._clear(view, retired)

    def _append(
        self, table: OfflineTable, found: Changes, time: datetime, created: datetime
    ) -> None:
        key = table.view.key
        if len(found.removed):
            table.append(found.removed.to_frame(key), time, created)
        if found.changed.any():
            rows = found.features.with_columns(found.ids.alias(key), found.digests.alias(DIGEST))
            table.append(rows.filter(found.changed), time, created)

    def _write(self, view: View, found: Changes, time: datetime, rewrite: bool) -> None:
        check_leases()
        self.database.delete(view, found.removed.to_list(), list(view.features))
        wanted = found.changed | rewrite
        ids = found.ids.filter(wanted)
        features = found.features.filter(wanted) if len(found.ids) else found.features
        for start in range(0, len(ids), _ROWS_ENCODED_AT_ONCE):
            rows = slice(start, start + _ROWS_ENCODED_AT_ONCE)
            values = {column.name: encode(column) for column in features[rows]}
            check_leases()
            self.database.write(view, ids[rows].to_list(), values, time)

    def _delete_strays(self, table: OfflineTable, time: datetime) -> None:
        """Remove the entities that the database has and the offline store has not."""
        view = table.view
        for ids in map(pl.Series, self.database.pages(view)):
            (known,) = table.digests(time, [UserRange.of(ids)])
            strays = ids.filter(~ids.is_in(known[view.key].implode()))
            check_leases()
            self.database.delete(view, strays.to_list(), list(view.features))

    def _clear(self, view: View, features: Sequence[str]) -> None:
        for ids in self.database.pages(view):
            check_leases()
            self.database.delete(view, ids, features)

    def _held(self, view: View) -> _ViewState | None:
        note = self.database.note(view.name)
        return _ViewState.model_validate_json(note) if note else None

    def _note(
        self,
        view: View,
        time: datetime,
        features: Iterable[str],
        checksum: int | None,
        basis: Basis | None = None,
    ) -> None:
        snapshot = self.offline.table(view).last_snapshot
        held = _ViewState(
            time=time, features=list(features), checksum=checksum, basis=basis, snapshot=snapshot
        )
        self.note(view.name, held.model_dump_json())


@contextmanager
def writing(spec: Spec, settings: Settings) -> Iterator[Writer]:
    """Wait until no other process is changing the spec's features."""
    with hold(spec, settings, "writer"):
        yield Writer(repo_storage(spec, settings), open_database(spec, settings))
