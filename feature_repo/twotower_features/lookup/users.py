"""What a request knows of its user: Feast's online values merged with the journal."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import orjson
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import SECOND
from twotower_core.data.feature_kinds import KINDS
from twotower_core.data.history import History
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.journal.journal import LiveEvent
from twotower_features.journal.precision import stored_precision
from twotower_features.lookup.decoding import Decoder
from twotower_features.lookup.merge import NO_EVENTS, merge, seen_items, without_retracted
from twotower_features.online.connection import open_database
from twotower_features.online.feast_encoding import decode
from twotower_features.views import USER_HISTORY, USER_PROFILE, feature_name

_TIMEOUT_S = 1
_HISTORY = tuple(
    (USER_HISTORY.name, name) for name in ("times", "item_ids", "kinds", "lats", "lons")
)
_SEEN = ((USER_HISTORY.name, "seen_item_ids"),)


@dataclass(frozen=True)
class UserFeatures:
    """What is known of the user of each request."""

    history: History
    profile: Mapping[str, pl.Series]  # Named and typed as in a `Dataset`.
    seen: tuple[Ints, Ints] | None  # Ragged, if asked for: the rows of all their items, ascending.
    known: Bools  # Whether anything at all is stored about them.

    @classmethod
    def cold(cls, count: int) -> Self:
        """Users of whom nothing is known."""
        history = History.empty(count)
        return cls(history, {}, (history.offsets, history.item), np.zeros(count, bool))


class UserStore:
    """Reads users' features from any thread, and raises `StoreDownError` if it cannot."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._database = open_database(spec, settings, _TIMEOUT_S)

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
        """
        if not len(user_ids):
            return UserFeatures.cold(0)
        columns = signature.users.feature_columns
        profiled = tuple((USER_PROFILE, feature_name(column)) for column in columns)
        found = self._database.read_users(user_ids, _HISTORY + profiled + _SEEN * seen)
        journals, times, items, kinds, lats, lons, *rest = zip(*found, strict=True)

        decoder = Decoder(catalogue, signature)
        standing = stored = decoder.stored(times, items, kinds, lats, lons)
        live, precision = NO_EVENTS, SECOND
        if trial or any(journals):
            tried = [event.entry(signature.events.default_kind) for event in trial]
            entries = [
                orjson.loads(f"[{journal or ''}]") + [entry for entry in tried if entry[0] == user]
                for user, journal in zip(user_ids, journals, strict=True)
            ]
            live, retractions = (decoder.entries(entries, retracted=r) for r in (False, True))
            precision = stored_precision(self._database)
            standing, live = without_retracted(stored, live, retractions, precision)

        ever = None
        if seen:
            ever = seen_items(decoder.items(rest.pop()), stored, standing, live, len(found))
        events = standing.where(standing.time < time[standing.request])
        if live:
            live = live.where(live.time <= time[live.request])
            events = merge(events, live, precision, catalogue.id_rank)
        profile = {
            column: pl.Series(column, decode(values, KINDS[kind].dtype), KINDS[kind].dtype)
            for (column, kind), values in zip(columns.items(), rest, strict=True)
        }
        known = np.array([any(values) for values in found])
        return UserFeatures(decoder.history(events, len(found)), profile, ever, known)

    def sample(self, count: int) -> list[str]:
        """The ids of up to `count` materialized users."""
        return self._database.ids(USER_HISTORY, count) if count else []
