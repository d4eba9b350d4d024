"""Bringing one view up to date, online and offline, by writing only the rows that changed.

The offline files say what changed. The database keeps a checksum of what it holds, and when that
is not the offline store's (after a crash, or on a new or emptied database) every row is rewritten.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
from pydantic import BaseModel

from twotower_core.arrays import Bools, Ints
from twotower_core.runtime.locks import lock
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.materialization.rows import Rows
from twotower_features.offline import OfflineTable
from twotower_features.online.connection import open_database
from twotower_features.online.database import Database, StoreDownError
from twotower_features.online.feast_encoding import encode
from twotower_features.views import DIGEST, View, repo_folder

NEWEST_EVENT = "newest_event"  # A note: the time of the newest event that is online.

_CLOCK_SKEW, _LONGEST_RUN = timedelta(minutes=5), timedelta(days=1)
_EVENTS_A_BATCH = 500_000  # These two bound the memory that an update takes.
_ROW_COST = 10
_USERS_A_COPY = 1_000


class _ViewState(BaseModel):
    """The database's note on a view."""

    time: datetime
    features: list[str]
    checksum: int | None  # None while it is being written.


@dataclass
class Writer:
    repo: Path
    database: Database
    _first_note: str | None = None

    def note(self, name: str, value: str) -> None:
        """Set a note, unless the database has lost our first, and so the writes since."""
        if self._first_note and self.database.note(self._first_note) is None:
            raise StoreDownError("The online store was emptied while it was written. Run again.")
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

    def update(
        self, rows: Rows, time: datetime, online: bool, progress: Progress = unwatched
    ) -> pl.Series:
        """Make `rows` the view's values from `time` on, and return the ids that were written."""
        view, table, held = rows.view, OfflineTable(self.repo, rows.view), self._held(rows.view)
        if online and held and held.time > time:  # See `is_newest`.
            table.discard_after(max(time, datetime.now(UTC)))
            held = _ViewState(time=time, features=held.features, checksum=None)
        table.conform()
        before = table.digests(time)
        changed, removed = _differences(before, rows)
        rewrite = online and (held is None or held.checksum != _checksum(before[DIGEST]))

        created, touched = table.new_snapshot(), pl.concat([rows.ids.filter(changed), removed])
        if len(touched):
            table.pin(touched, time, held.time if held else time, created)
        if online and (rewrite or len(touched)):
            self._begin(view, held, time)
            gone = _without(self._stored_ids(view), rows.ids) if rewrite else removed
            self.database.delete(view, gone.to_list(), list(view.features))
        if len(removed):
            table.append(removed.to_frame(view.key), time, created)

        positions, done = np.flatnonzero(changed | rewrite), 0
        for batch in _batches(positions, rows.sizes):
            ids, features = rows.ids.gather(batch), rows.build(batch)
            if changed[batch].any():
                identity = {view.key: ids, DIGEST: rows.digests.gather(batch)}
                table.append(
                    features.with_columns(**identity).filter(changed[batch]), time, created
                )
            if online:
                values = {column.name: encode(column) for column in features}
                self.database.write(view, ids.to_list(), values, time)
            done += len(batch)
            progress(done, len(positions), view.name)
        if online:
            self._note(view, time, view.features, _checksum(rows.digests))
        return pl.concat([rows.ids.gather(positions), removed])

    def erase(self, view: View, entities: Sequence[str]) -> None:
        """Remove some entities' offline rows, after the database has lost their values."""
        table, held = OfflineTable(self.repo, view), self._held(view)
        if held and held.checksum is not None and table.exists():
            digests = table.digests(held.time)
            theirs = _checksum(digests[DIGEST].filter(digests[view.key].is_in(entities)))
            self._note(view, held.time, held.features, held.checksum ^ theirs)
        table.erase(entities)

    def copy(self, source: View, target: View) -> None:
        """Give one user view the online values of another, whatever features that has."""
        self.drop(target)
        self.database.create(target)
        if not (held := self._held(source)):
            return
        self._note(target, held.time, held.features, None)
        features = tuple((source.name, name) for name in held.features)
        ids = self.database.ids(source)
        for start in range(0, len(ids), _USERS_A_COPY):
            users = ids[start : start + _USERS_A_COPY]
            rows, _ = self.database.read_users(users, features, (source.name,))
            found = {
                user: [value or b"" for value in values]
                for user, (_, *values) in zip(users, rows, strict=True)
                if any(values)
            }
            if found:
                columns = dict(zip(held.features, zip(*found.values(), strict=True), strict=True))
                self.database.write(target, list(found), columns, held.time)

    def drop(self, view: View) -> None:
        """Remove a view, online and offline."""
        if held := self._held(view):
            self._note(view, held.time, held.features, None)
            self.database.delete(view, self.database.ids(view), held.features)
            self.database.delete_note(view.name)
        OfflineTable(self.repo, view).drop()

    def _begin(self, view: View, held: _ViewState | None, time: datetime) -> None:
        """Mark the view as being written, and drop the features that it no longer has."""
        retired = [name for name in held.features if name not in view.features] if held else []
        self.database.create(view)
        self._note(view, time, [*view.features, *retired], None)
        if retired:
            self.database.delete(view, self.database.ids(view), retired)

    def _stored_ids(self, view: View) -> pl.Series:
        return pl.Series(self.database.ids(view) if view.features else [], dtype=pl.String)

    def _held(self, view: View) -> _ViewState | None:
        note = self.database.note(view.name)
        return _ViewState.model_validate_json(note) if note else None

    def _note(
        self, view: View, time: datetime, features: Iterable[str], checksum: int | None
    ) -> None:
        held = _ViewState(time=time, features=list(features), checksum=checksum)
        self.note(view.name, held.model_dump_json())


@contextmanager
def writing(spec: Spec, settings: Settings) -> Iterator[Writer]:
    """Wait until no other process is changing this home's features. Death releases the lock."""
    repo = repo_folder(spec, settings)
    with lock(repo / "writer.lock"):
        yield Writer(repo, open_database(spec, settings))


def _differences(before: pl.DataFrame, rows: Rows) -> tuple[Bools, pl.Series]:
    """Which rows are new or changed, and the ids that have gone."""
    changed = ~rows.digests.is_in(before[DIGEST].implode()).to_numpy()
    outdated = before[rows.view.key].filter(~before[DIGEST].is_in(rows.digests.implode()))
    return changed, _without(outdated, rows.ids.filter(changed))


def _without(ids: pl.Series, others: pl.Series) -> pl.Series:
    return ids.filter(~ids.is_in(others.implode()))


def _checksum(digests: pl.Series) -> int:
    return int(np.bitwise_xor.reduce(digests.to_numpy()))


def _batches(positions: Ints, sizes: Ints) -> list[Ints]:
    batch = np.cumsum(sizes[positions] + _ROW_COST) // _EVENTS_A_BATCH
    return np.split(positions, np.flatnonzero(np.diff(batch)) + 1) if len(positions) else []
