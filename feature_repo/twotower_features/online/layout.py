"""Which online view holds the users' features for each signature.

A view's key is a digest of the parts of a signature that shape its values. The views that Feast
knows follow the spec. A kept release with another key reads a pinned view, named for that key.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Self

from pydantic import BaseModel

from twotower_core.data.clock import SECOND
from twotower_core.spec.signature import Signature
from twotower_features.online.database import Database
from twotower_features.views import USER_HISTORY, USER_PROFILE

LAYOUT, THROUGH = "layout", "through"
NOTES = (LAYOUT, THROUGH, "precision")  # The last two stand in for the first in a store of 0.1.0.


class Layout(BaseModel, frozen=True):
    """The database's note on its user views. It names a view only while that is complete."""

    views: dict[str, str] = {}  # By key.
    precisions: dict[str, int] = {}  # Of the tables' times, by history key.
    unkeyed_precision: int | None = None  # Set for a store of 0.1.0, whose views serve every key.
    revision: str = ""  # Never repeats, so a reader can tell that nothing changed meanwhile.

    @classmethod
    def of(cls, notes: Sequence[str | None]) -> Self:
        """The layout, from the values of `NOTES`."""
        layout, through, precision = notes
        if layout:
            return cls.model_validate_json(layout)
        return cls(unkeyed_precision=int(precision or SECOND)) if through else cls()

    @classmethod
    def read(cls, database: Database) -> Self:
        return cls.of(database.notes(NOTES))

    def view(self, key: str) -> str | None:
        """The name of the view that holds a key's values, or None if none does."""
        return plain_view(key) if self.unkeyed_precision else self.views.get(key)

    def precision(self, key: str) -> int:
        return self.precisions.get(key) or self.unkeyed_precision or SECOND

    def only(self, keys: Iterable[str]) -> Self:
        """The layout of just these keys."""
        views = {key: view for key in keys if (view := self.view(key))}
        precisions = {key: self.precision(key) for key in views if is_history(key)}
        return type(self)(views=views, precisions=precisions)


def view_keys(signature: Signature) -> tuple[str, ...]:
    """The key of a signature's history, then that of its profile if it has user features."""
    features = tuple(sorted(signature.users.features.items()))
    history = history_key(signature)
    return (history, _key(USER_PROFILE, features)) if features else (history,)


def history_key(signature: Signature) -> str:
    events = signature.events
    kinds = events.kind and (events.kind.column, *sorted(events.weights), events.default_kind)
    places = events.location and (events.location.lat, events.location.lon)
    return _key(USER_HISTORY.name, (signature.timezone, kinds, places, signature.model.history))


def plain_view(key: str) -> str:
    """The name of the view that holds a key's values while the key is the spec's."""
    return key.rpartition("_")[0]


def is_history(key: str) -> bool:
    return plain_view(key) == USER_HISTORY.name


def is_key(name: str) -> bool:
    """Whether a name is a key, and so that of a pinned view."""
    return plain_view(name) in (USER_HISTORY.name, USER_PROFILE)


@cache
def _key(view: str, parts: tuple[object, ...]) -> str:
    return f"{view}_{hashlib.sha256(ascii(parts).encode()).hexdigest()[:12]}"
