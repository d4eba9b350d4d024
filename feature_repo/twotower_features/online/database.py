"""What the online store and the journal need from the database that they share."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import islice
from types import MappingProxyType
from typing import Any

import orjson

from twotower_core.errors import TwotowerError
from twotower_features.views import View

FORMAT = 1

LIVE_EVENTS = "events"  # The set whose members are JSON arrays that begin with a user's id.
CLOSED = "closed"  # The set of closed items, and the note that changes whenever it does.
SETTLED = "settled"  # The note that changes whenever settling has removed live events.

_MISSING = (
    "The online store has no features for this release: the store is new or was emptied, or the"
    " release was not kept at the last materialization. Run `twotower refresh`."
)

Feature = tuple[str, str]  # A view's name, and the name of one of its features.
Notes = tuple[str | None, ...]
Sets = Mapping[str, Collection[str]]  # Members, by the name of their set.
EMPTY: Mapping[str, Any] = MappingProxyType({})


class StoreDownError(TwotowerError):
    """The feature database cannot be read or written just now."""


class FeaturesMissingError(StoreDownError):
    """The database has no materialized features for a release's signature."""

    def __init__(self, message: str = _MISSING) -> None:
        super().__init__(message)


class Database(ABC):
    """Feast's online values, and beside them our ordered sets of text and named notes.

    Nothing connects until it is used, and every method may raise `StoreDownError`. An instance can
    be shared by threads. Changes to sets and notes are durable on return, with all earlier writes.
    """

    @abstractmethod
    def read_users(
        self,
        users: Sequence[str],
        features: tuple[Feature, ...],
        notes: tuple[str, ...],
        most: int = -1,
    ) -> tuple[list[Sequence[Any]], Notes]:
        """A row for each of one or more users, and the values of one or more notes.

        A row has the user's members of `LIVE_EVENTS`, last first and joined by commas, then each
        value. There are at `most` so many members, unless that is negative. What is absent is None.
        The values are never older than the members, nor the notes than the values.
        """

    @abstractmethod
    def create(self, view: View) -> None:
        """Make room for a view, unless there is some."""

    @abstractmethod
    def write(
        self, view: View, ids: Sequence[str], values: Mapping[str, Sequence[bytes]], time: datetime
    ) -> None:
        """Store encoded columns. A reader sees all of an entity's new values or none."""

    @abstractmethod
    def delete(self, view: View, ids: Sequence[str], features: Sequence[str]) -> None: ...

    @abstractmethod
    def ids(self, view: View) -> Iterator[str]:
        """The entities that have values in a view, and possibly others of their kind.

        They are fetched a few at a time, and the view may be changed meanwhile.
        """

    def pages(self, view: View, size: int = 500_000) -> Iterator[list[str]]:
        """`ids` in lists."""
        ids = self.ids(view)
        while page := list(islice(ids, size)):
            yield page

    @abstractmethod
    def erase(self, users: Sequence[str]) -> None:
        """Delete users' values from every view, and any copy that the database left behind."""

    @abstractmethod
    def change(
        self, *, added: Sets = EMPTY, removed: Sets = EMPTY, notes: Mapping[str, str] = EMPTY
    ) -> None:
        """Add and remove members of sets, and set notes: all of it, or none."""

    def add(self, name: str, members: Collection[str]) -> None:
        self.change(added={name: members})

    @abstractmethod
    def remove(self, name: str, members: Iterable[str]) -> None:
        """Remove members in batches. This works even when the database is full."""

    @abstractmethod
    def members(self, name: str, prefix: str = "") -> list[str]: ...

    @abstractmethod
    def count(self, name: str, first_prefix: str, last_prefix: str) -> int:
        """How many members there are from those with one prefix through those with another."""

    @abstractmethod
    def among(self, name: str, candidates: Sequence[str]) -> set[str]:
        """The candidates that are members."""

    @abstractmethod
    def notes(self, names: Sequence[str]) -> Notes:
        """The values of some notes at one moment, with None for those that are absent."""

    def note(self, name: str) -> str | None:
        return self.notes([name])[0]

    @abstractmethod
    def note_names(self) -> list[str]: ...

    @abstractmethod
    def delete_note(self, name: str) -> None: ...

    @abstractmethod
    def set_note(self, name: str, value: str) -> None: ...


def user_prefix(user: str) -> str:
    """How a user's members of `LIVE_EVENTS` begin."""
    return f"[{orjson.dumps(user).decode()},"


def refuse_newer(found: int) -> None:
    if found > FORMAT:
        raise TwotowerError(
            f"The feature store is in format {found}, and this twotower reads up to format"
            f" {FORMAT}. Upgrade twotower."
        )
