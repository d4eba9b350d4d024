"""What a request knows of its user: Feast's online values merged with the journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress
from typing import Any, Self

import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.feature_kinds import KINDS
from twotower_core.data.history import History
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.journal.entries import parse_entries
from twotower_features.journal.journal import Journal, LiveEvent
from twotower_features.journal.precision import Precision
from twotower_features.lookup.decoding import Decoder
from twotower_features.lookup.merge import NO_EVENTS, merge, seen_items, without_retracted
from twotower_features.online.connection import open_database
from twotower_features.online.database import Feature, FeaturesMissingError, Notes
from twotower_features.online.feast_encoding import decode
from twotower_features.online.layout import NOTES, Layout, view_keys
from twotower_features.views import USER_HISTORY, feature_name

_TIMEOUT_S = 1
_USERS_AT_ONCE = 10_000
_LISTS = ("times", "item_ids", "kinds", "lats", "lons")


@dataclass(frozen=True)
class UserFeatures:
    """What is known of the user of each request."""

    history: History
    profile: Mapping[str, pl.Series]  # Named and typed as in a `Dataset`.
    seen: tuple[Ints, Ints] | None  # Ragged, if asked for: the rows of all their items, ascending.

    @classmethod
    def cold(cls, count: int) -> Self:
        """Users of whom nothing is known."""
        history = History.empty(count)
        return cls(history, {}, (history.offsets, history.item))


class UserStore:
    """Reads users' features from any thread, and raises `StoreDownError` if it cannot."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._database = open_database(spec, settings, _TIMEOUT_S)
        self._journal = Journal(spec, settings)
        self._last: tuple[Notes, Layout] = ((), Layout())

    def read(
        self,
        user_ids: Sequence[str],
        time: Ints,
        catalogue: Catalogue,
        signature: Signature,
        *,
        seen: bool = False,
        trial: Sequence[LiveEvent] = (),
    ) -> UserFeatures:
        """Each user as a release needs them for a request at `time`.

        The history has the tables' events before that time and live ones up to and including it,
        less items and kinds that the release cannot place. `trial` events count as live, unsaved.
        Raises `FeaturesMissingError` if nothing is materialized for the signature.
        """
        if not len(user_ids):
            return UserFeatures.cold(0)
        columns, keys = signature.users.feature_columns, view_keys(signature)
        lists = (*_LISTS, "seen_item_ids") if seen else _LISTS
        found, layout = self._values(user_ids, keys, lists, tuple(columns))
        journals, times, items, kinds, lats, lons, *rest = zip(*found, strict=True)

        decoder = Decoder(catalogue, signature)
        standing = stored = decoder.stored(times, items, kinds, lats, lons)
        live = NO_EVENTS
        precision = Precision(layout.precision(keys[0]), signature.timezone)
        if trial or any(journals):
            tried = [event.entry(event.kind or signature.events.default_kind) for event in trial]
            entries = [
                parse_entries(journal) + [entry for entry in tried if entry.user == user]
                for user, journal in zip(user_ids, journals, strict=True)
            ]
            live, retractions = (decoder.entries(entries, retracted=r) for r in (False, True))
            standing, live = without_retracted(stored, live, retractions, precision)

        ever = None
        if seen:
            ever = seen_items(decoder.items(rest.pop(0)), stored, standing, live, len(found))
        events = standing.where(standing.time < time[standing.request])
        if live:
            live = live.where(live.time <= time[live.request])
            events = merge(events, live, precision, catalogue.id_rank)
        profile = {
            column: pl.Series(column, decode(values, KINDS[kind].dtype), KINDS[kind].dtype)
            for (column, kind), values in zip(columns.items(), rest, strict=True)
        }
        return UserFeatures(decoder.history(events, len(found)), profile, ever)

    def serves(self, signature: Signature) -> bool:
        """Whether users' features are materialized for a signature."""
        return all(map(Layout.read(self._database).view, view_keys(signature)))

    def ids(self, signature: Signature) -> list[str]:
        """The sorted ids of all users who have materialized events under a signature."""
        keys = view_keys(signature)
        while True:
            layout = Layout.read(self._database)
            view = _views(layout, keys)[0]
            stored = sorted(set(self._database.ids(replace(USER_HISTORY, name=view))))
            if Layout.read(self._database) == layout:
                break
        counts: list[int | None] = []
        for start in range(0, len(stored), _USERS_AT_ONCE):
            found, _ = self._values(stored[start : start + _USERS_AT_ONCE], keys, ("event_count",))
            counts += decode((count for _, count in found), pl.Int64())
        return list(compress(stored, counts))

    def sample(self, count: int) -> list[str]:
        """The ids of up to `count` materialized users."""
        return self._database.ids(USER_HISTORY, count) if count else []

    def _values(
        self,
        users: Sequence[str],
        keys: tuple[str, ...],
        history: tuple[str, ...],
        profile: tuple[str, ...] = (),
    ) -> tuple[list[Sequence[Any]], Layout]:
        """Each user's journal and values, with the layout that held while they were read."""
        notes, layout = self._last
        if not all(map(layout.view, keys)):
            self._journal.catch_up()
            notes, layout = self._remember(self._database.notes(NOTES))
        while True:
            features = _features(_views(layout, keys), history, profile)
            found, notes_after = self._database.read_users(users, features, NOTES)
            if notes_after == notes:
                return found, layout
            notes, layout = self._remember(notes_after)

    def _remember(self, notes: Notes) -> tuple[Notes, Layout]:
        self._last = last = notes, Layout.of(notes)
        return last


def _views(layout: Layout, keys: tuple[str, ...]) -> tuple[str, ...]:
    views = tuple(filter(None, map(layout.view, keys)))
    if len(views) < len(keys):
        raise FeaturesMissingError
    return views


@cache
def _features(
    views: tuple[str, ...], history: tuple[str, ...], profile: tuple[str, ...]
) -> tuple[Feature, ...]:
    profiled = ((views[-1], feature_name(column)) for column in profile)
    return (*((views[0], name) for name in history), *profiled)
