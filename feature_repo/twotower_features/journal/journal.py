"""What reaches us between materializations: live events, retractions, closures and erasures.

Each is a member of a set, so writers need no lock, and neither repeats nor order matter.
"""

import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import polars as pl

from twotower_core.errors import InputError, suggestion
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import EventInputs, Signature
from twotower_features.journal.entries import Entry, entry_table, kinds_under, matches
from twotower_features.journal.erasures import Erasures
from twotower_features.journal.migration import Migration
from twotower_features.online.connection import open_database
from twotower_features.online.database import CLOSED, LIVE_EVENTS, SETTLED, Database, StoreDownError
from twotower_features.time_precision import Precision

EventsOf = Callable[[pl.Series], pl.DataFrame]  # The events of some users.

_TIMEOUT_S = 2


@dataclass(frozen=True)
class LiveEvent:
    user: str
    item: str
    time: int  # Microseconds.
    kind: str | None = None  # None is the default kind.
    lat: float | None = None
    lon: float | None = None
    session: str | None = None
    query: str | None = None
    value: float | None = None

    def entry(self, kind: str, *, retracted: bool = False) -> Entry:
        """The event, or its retraction, as the journal holds it."""
        details = () if retracted else (self.lat, self.lon, self.session, self.query, self.value)
        return Entry(self.user, int(self.time), self.item, kind, retracted, *details)


class Journal:
    """One spec's journal. A change is durable on return; any call may raise `StoreDownError`."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._signature = spec.signature
        self._store = open_database(spec, settings, _TIMEOUT_S)
        self._erasures = Erasures(spec, settings, self._store)
        self._migration = Migration(spec, settings, self._store, self._erasures)
        self._caught_up = False
        self._closed: tuple[str | None, frozenset[str]] = (None, frozenset())

    def catch_up(self) -> None:
        """Take over what 0.1.0 or another database holds. Every other method does this first."""
        if not self._caught_up:
            self._erasures.catch_up()
            self._migration.run()
            self._caught_up = True

    def leave_sqlite(self) -> None:
        """After a move to Redis, empty the SQLite database of what Redis has taken over."""
        self.catch_up()
        self._migration.finish()

    def append(self, events: Sequence[LiveEvent], signature: Signature | None = None) -> None:
        """Store all events, except an erased user's, or none. An unknown kind refuses them all.

        `signature` is the served release's. Its kinds are known too, and the default is its own.
        """
        self._add(events, signature, retracted=False)

    def retract(self, events: Sequence[LiveEvent], signature: Signature | None = None) -> None:
        """Cancel events for good, whether they are live, in the tables or yet to arrive."""
        self._add(events, signature, retracted=True)

    def set_closed(self, item_ids: Iterable[str], closed: bool) -> None:
        """Close or reopen all of some items, or none."""
        items = list(item_ids)
        self._closures_version()
        if closed:
            self._database.change(added={CLOSED: items}, notes={CLOSED: uuid.uuid4().hex})
        else:
            self._migration.reopen(items)
            self._database.change(removed={CLOSED: items}, notes={CLOSED: uuid.uuid4().hex})

    def closed(self) -> frozenset[str]:
        """The items closed through the API. It is the same object until they change."""
        version = self._closures_version()
        if version != self._closed[0]:
            self._closed = version, frozenset(self._database.members(CLOSED))
        return self._closed[1]

    def probe_write(self) -> None:
        """Make a write that means nothing, to learn whether the database takes any."""
        self._database.set_note("probed", uuid.uuid4().hex)

    def erase(self, user: str) -> None:
        """Drop a user's entries and online values, and refuse new entries. A hash stays."""
        self.leave_sqlite()
        self._erasures.add(user)

    def erased(self, users: pl.Series) -> pl.Series:
        """Whether each user has been erased."""
        self.catch_up()
        return self._erasures.mask(users)

    def is_erased(self, user: str, *, home_only: bool = False) -> bool:
        """Whether one user has been erased; with `home_only`, without asking the database."""
        if not home_only:
            self.catch_up()
        return bool(self._erasures.among([user], home_only=home_only))

    def erased_as_far_as_known(self, users: pl.Series) -> pl.Series:
        """`erased`, or while the database is down, whether the home has each user's erasure."""
        try:
            return self.erased(users)
        except StoreDownError:
            return self._erasures.mask(users, home_only=True)

    def retractions(self) -> pl.DataFrame:
        """The `user`, `time`, `item` and `kind` of each retraction."""
        return self._entries().filter("retracted")

    def erasures(self) -> int:
        """How many users have ever been erased."""
        self.catch_up()
        return self._erasures.count()

    def settle(self, sources: Sequence[tuple[Signature, Precision, EventsOf]]) -> None:
        """Drop the retracted live events, and those that the materialized tables include.

        An event stays while a source that knows its kind lacks it. Retractions stay, since every
        later export may still have the row.
        """
        entries = self._entries().with_columns(kind_in_any_case=pl.col("kind").str.to_lowercase())
        live = entries.filter(~pl.col("retracted"))
        included = awaited = pl.repeat(False, len(live), eager=True)
        for signature, precision, events_of in sources if len(live) else ():
            events = events_of(live["user"].unique())
            matched = matches(live, events, signature, precision)["member"]
            found = live["member"].is_in(matched.implode())
            included |= found
            awaited |= ~found & kinds_under(signature.events, live["kind"]).is_not_null()
        key = ["user", "time", "item", "kind_in_any_case"]
        settled = [
            live.filter(included & ~awaited),
            live.join(entries.filter("retracted"), on=key, how="semi"),
            entries.filter(self.erased(entries["user"])),  # Appended during the erasure.
        ]
        if len(members := pl.concat(each["member"] for each in settled).unique().sort()):
            self._database.remove(LIVE_EVENTS, members)
            with suppress(StoreDownError):  # A full database can still be settled.
                self._database.set_note(SETTLED, uuid.uuid4().hex)

    def _add(
        self, events: Sequence[LiveEvent], signature: Signature | None, retracted: bool
    ) -> None:
        served = (signature or self._signature).events
        kinds = {name: self._kind(name, served) for name in {event.kind for event in events}}
        self.catch_up()
        erased = self._erasures.among({event.user for event in events})
        members = [
            event.entry(kinds[event.kind], retracted=retracted).member
            for event in events
            if event.user not in erased
        ]
        self._database.add(LIVE_EVENTS, members)

    def _kind(self, name: str | None, served: EventInputs) -> str:
        """The kind that a name stands for in the served release, or else in the spec."""
        if not name:
            return served.default_kind
        if kind := served.kind_named(name) or self._signature.events.kind_named(name):
            return kind
        kinds = served.weights | self._signature.events.weights
        hint = suggestion(name, kinds) or f" The kinds are {', '.join(kinds)}."
        raise InputError(f"`{name}` is not a kind of event in the spec.{hint}")

    def _entries(self) -> pl.DataFrame:
        return entry_table(self._database.members(LIVE_EVENTS))

    def _closures_version(self) -> str | None:
        """The closures' version. If the database was emptied, those last read are stored again."""
        version = self._database.note(CLOSED)
        if version is None and (known := self._closed[1]):
            version = uuid.uuid4().hex
            self._database.change(added={CLOSED: known}, notes={CLOSED: version})
        return version

    @property
    def _database(self) -> Database:
        self.catch_up()
        return self._store
