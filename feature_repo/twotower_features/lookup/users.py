"""What a request knows of its user: Feast's online values merged with the journal."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import islice
from typing import Any, Self

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.feature_kinds import KINDS
from twotower_core.data.history import History
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.journal.entries import Entry, parse_entries
from twotower_features.journal.journal import Journal, LiveEvent
from twotower_features.lookup.decoding import Decoder
from twotower_features.lookup.live_event_merge import (
    NO_EVENTS,
    EventArrays,
    concatenate,
    merge,
    seen_items,
    without_retracted,
)
from twotower_features.lookup.long_journals import DecodedJournal, LongJournals, covers, page_size
from twotower_features.online.connection import open_database
from twotower_features.online.database import Feature, FeaturesMissingError, Notes
from twotower_features.online.feast_encoding import decode
from twotower_features.online.layout import NOTES, Layout, view_keys
from twotower_features.time_precision import Precision
from twotower_features.views import USER_HISTORY, feature_name

_TIMEOUT_S = 1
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


@dataclass(frozen=True)
class _Plan:
    """Where a signature's features are, for as long as the first few of `NOTES` stay the same."""

    signature: Signature
    notes: Notes
    history_view: str
    profile: tuple[Feature, ...]
    precision: Precision


@dataclass(frozen=True)
class _Lookup:
    """Some requests, each with its time and its user's newest entries."""

    time: Ints
    catalogue: Catalogue
    signature: Signature
    seen: bool
    entries: Sequence[list[Entry]]

    def features(
        self, found: list[Sequence[Any]], precision: Precision, whole: Mapping[int, DecodedJournal]
    ) -> UserFeatures:
        """From each request's stored values, and the `whole` journals of those that need them."""
        _, times, items, kinds, lats, lons, *rest = zip(*found, strict=True)
        time, decoder = self.time, Decoder(self.catalogue, self.signature)
        stored = decoder.stored(times, items, kinds, lats, lons)
        live = retractions = NO_EVENTS
        if any(self.entries):
            live, retractions = (decoder.entries(self.entries, retracted=r) for r in (False, True))
        if whole:
            older, cancelling = zip(*self._excerpts(whole, stored, live, precision), strict=True)
            live = concatenate(*older, live).distinct()
            retractions = concatenate(*cancelling, retractions)
        standing, live = without_retracted(stored, live, retractions, precision)

        ever = None
        if self.seen:
            sent = [(np.full(len(each.items), n), each.items) for n, each in whole.items()]
            sent.append((live.request, live.item))
            ever = seen_items(decoder.items(rest.pop(0)), stored, standing, sent, len(found))
        events = standing.where(standing.time < time[standing.request])
        if live:
            live = live.where(live.time <= time[live.request])
            events = merge(events, live, precision, self.catalogue.id_rank)
        columns = self.signature.users.feature_columns
        profile = {
            column: pl.Series(column, decode(values, KINDS[kind].dtype), KINDS[kind].dtype)
            for (column, kind), values in zip(columns.items(), rest, strict=True)
        }
        return UserFeatures(decoder.history(events, len(found)), profile, ever)

    def _excerpts(
        self,
        whole: Mapping[int, DecodedJournal],
        stored: EventArrays,
        live: EventArrays,
        precision: Precision,
    ) -> Iterator[tuple[EventArrays, EventArrays]]:
        """Of each whole journal, the live events and the retractions that bear on its request."""
        for n, journal in whole.items():
            held, sent = (
                each.take(slice(*each.request.searchsorted([n, n + 1]))) for each in (stored, live)
            )
            limit = self.signature.model.history
            newest = journal.newest(self.time[n], limit, held.of_request(0), precision)
            near = journal.retractions_near(np.append(held.time, sent.time), precision)
            yield newest.of_request(n), near.of_request(n)


class UserStore:
    """Reads users' features from any thread, and raises `StoreDownError` if it cannot."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._database = open_database(spec, settings, _TIMEOUT_S)
        self.journal = Journal(spec, settings)
        self._long_journals = LongJournals(self._database)
        self._last_plan: _Plan | None = None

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
        lists = (*_LISTS, "seen_item_ids") if seen else _LISTS
        size = page_size(signature)
        found, precision = self._values(user_ids, signature, lists, size)
        pages = [parse_entries(row[0])[::-1] for row in found]
        tried = [event.entry(event.kind or signature.events.default_kind) for event in trial]
        entries = [
            page + [entry for entry in tried if entry.user == user]
            for user, page in zip(user_ids, pages, strict=True)
        ]
        asked = _Lookup(time, catalogue, signature, seen, entries)
        full = [n for n, page in enumerate(pages) if len(page) == size]
        if not (full and seen):
            users = asked.features(found, precision, {})
            full = [n for n in full if not covers(pages[n], users.history, n, signature)]
            if not full:
                return users
        whole = {n: self._long_journals.read(pages[n], catalogue, signature) for n in full}
        # Again, since what was settled meanwhile is only in the values.
        return asked.features(*self._values(user_ids, signature, lists, 0), whole)

    def serves(self, signature: Signature) -> bool:
        """Whether users' features are materialized for a signature."""
        return all(map(Layout.read(self._database).view, view_keys(signature)))

    def sample(self, count: int) -> list[str]:
        """The ids of up to `count` materialized users."""
        return list(islice(self._database.ids(USER_HISTORY), count))

    def _values(
        self, users: Sequence[str], signature: Signature, history: tuple[str, ...], entries: int
    ) -> tuple[list[Sequence[Any]], Precision]:
        """Each user's newest entries, some features of their history and their profile."""
        plan = self._last_plan
        while True:
            if plan is None or plan.signature is not signature:
                plan = self._last_plan = self._plan(signature)
            features = _features(plan.history_view, history) + plan.profile
            found, notes = self._database.read_users(
                users, features, NOTES[: len(plan.notes)], entries
            )
            if notes == plan.notes:
                return found, plan.precision
            plan = self._last_plan = None

    def _plan(self, signature: Signature) -> _Plan:
        self.journal.catch_up()
        notes, keys = self._database.notes(NOTES), view_keys(signature)
        layout = Layout.of(notes)
        views = [view for key in keys if (view := layout.view(key))]
        if len(views) < len(keys):
            raise FeaturesMissingError
        return _Plan(
            signature,
            notes if layout.unkeyed_precision else notes[:1],
            views[0],
            _features(views[-1], tuple(map(feature_name, signature.users.feature_columns))),
            Precision(layout.precision(keys[0]), signature.timezone),
        )


@cache
def _features(view: str, names: tuple[str, ...]) -> tuple[Feature, ...]:
    return tuple((view, name) for name in names)
