"""What reaches us between materializations: live events, retractions, closures and erasures.

Each is a member of a set, so writers need no lock, and neither repeats nor order matter.
"""

import hashlib
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import orjson
import polars as pl

from twotower_core.data.dataset import EVENT_KEY, Dataset
from twotower_core.errors import InputError, suggestion
from twotower_core.runtime.files import write_text
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.precision import precision_of, window
from twotower_features.online.connection import open_database
from twotower_features.online.database import LIVE_EVENTS, user_prefix
from twotower_features.views import repo_folder

_CLOSED, _ERASED = "closed", "erased"
_TIMEOUT_S = 2

# An entry is a JSON array: these, then the event's other fields unless it is a retraction.
_ENTRY = {
    "user": pl.String,
    "time": pl.Int64,
    "item": pl.String,
    "kind": pl.String,
    "retracted": pl.Boolean,
}


@dataclass(frozen=True)
class LiveEvent:
    user: str
    item: str
    time: int  # Microseconds.
    kind: str | None = None  # None is the spec's default kind.
    lat: float | None = None
    lon: float | None = None
    session: str | None = None
    query: str | None = None
    value: float | None = None

    def entry(self, default_kind: str, *, retracted: bool = False) -> list[Any]:
        key = [self.user, int(self.time), self.item, self.kind or default_kind, retracted]
        if retracted:
            return [*key, None, None]
        return [*key, self.lat, self.lon, self.session, self.query, self.value]


class Journal:
    """One spec's journal. A change is durable on return; any call may raise `StoreDownError`."""

    def __init__(self, spec: Spec, settings: Settings) -> None:
        self._spec = spec
        self._erasures = repo_folder(spec, settings) / _ERASED
        self._database = open_database(spec, settings, _TIMEOUT_S)
        self._closed: tuple[str | None, frozenset[str]] = (None, frozenset())

    def append(self, events: Sequence[LiveEvent]) -> None:
        """Store events, except an erased user's. An unknown kind refuses them all."""
        self._add(events, retracted=False)

    def retract(self, events: Sequence[LiveEvent]) -> None:
        """Cancel events for good, whether they are live, in the tables or yet to arrive."""
        self._add(events, retracted=True)

    def set_closed(self, item_ids: Iterable[str], closed: bool) -> None:
        (self._database.add if closed else self._database.remove)(_CLOSED, item_ids)
        self._database.set_note(_CLOSED, uuid.uuid4().hex)

    def closed(self) -> frozenset[str]:
        """The items closed through the API. It is the same object until they change."""
        version = self._database.note(_CLOSED)
        if version != self._closed[0]:
            self._closed = version, frozenset(self._database.members(_CLOSED))
        return self._closed[1]

    def erase(self, user: str) -> None:
        """Drop a user's entries and refuse new ones. Only a hash of the id is kept."""
        write_text(self._erasures / _pseudonym(user), "")  # It must outlive an emptied database.
        self._database.add(_ERASED, [_pseudonym(user)])
        self._database.remove(LIVE_EVENTS, self._database.members(LIVE_EVENTS, user_prefix(user)))

    def erased(self, users: pl.Series) -> pl.Series:
        """Whether each user has been erased."""
        erased = {*self._database.members(_ERASED), *(f.name for f in self._erasures.glob("*"))}
        distinct = users.unique().to_list() if erased else []
        return users.is_in([user for user in distinct if _pseudonym(user) in erased])

    def withhold(self, dataset: Dataset) -> Dataset:
        """The dataset without erased users and retracted events; the same object if it has none."""
        events, users = dataset.events, dataset.users
        withheld, erased = self.erased(events["user"]), self.erased(users["id"])
        retractions = self._entries().filter("retracted")
        withheld = withheld.scatter(self._matches(retractions, events)["row"], True)
        if not (withheld.any() or erased.any()):
            return dataset
        return replace(dataset, events=events.filter(~withheld), users=users.filter(~erased))

    def settle(self, events: pl.DataFrame) -> None:
        """Drop the live events that these materialized events include, and the retracted ones.

        Retractions stay, since every later export may still have the row.
        """
        entries = self._entries()
        live = entries.filter(~pl.col("retracted"))
        settled = [
            self._matches(live, events),
            live.join(entries.filter("retracted"), on=EVENT_KEY, how="semi"),
            entries.filter(self.erased(entries["user"])),  # Appended during the erasure.
        ]
        self._database.remove(LIVE_EVENTS, pl.concat(each["member"] for each in settled).unique())

    def _add(self, events: Sequence[LiveEvent], retracted: bool) -> None:
        kinds, default_kind = self._spec.events.weights, self._spec.events.default_kind
        if unknown := {event.kind for event in events if event.kind} - kinds.keys():
            hint = suggestion(min(unknown), kinds) or f" The kinds are {', '.join(kinds)}."
            raise InputError(f"`{min(unknown)}` is not a kind of event in the spec.{hint}")
        pseudonyms = {user: _pseudonym(user) for user in {event.user for event in events}}
        erased = self._database.among(_ERASED, list(pseudonyms.values()))
        entries = (
            event.entry(default_kind, retracted=retracted)
            for event in events
            if pseudonyms[event.user] not in erased
        )
        self._database.add(LIVE_EVENTS, [_member(entry) for entry in entries])

    def _entries(self) -> pl.DataFrame:
        members = self._database.members(LIVE_EVENTS)
        keys = [orjson.loads(member)[: len(_ENTRY)] for member in members]
        entries = pl.DataFrame(keys, schema=_ENTRY, orient="row")
        return entries.with_columns(member=pl.Series(members, dtype=pl.String))

    def _matches(self, entries: pl.DataFrame, events: pl.DataFrame) -> pl.DataFrame:
        """Each entry's `member` with the `row` of each event that it stands for."""
        if entries.is_empty():
            return pl.DataFrame(schema={"member": pl.String, "row": pl.UInt32})
        key = ["user", "item", "kind"]
        after, before = window(pl.col("time"), precision_of(events["time"], self._spec.timezone))
        rows = events.select(*key, stored=pl.col("time").dt.epoch("us")).with_row_index("row")
        pairs = rows.lazy().join(entries.lazy(), on=key)
        same = pl.col("stored").is_between(after, before, closed="none")
        return pairs.filter(same).select("member", "row").collect()


def _member(entry: list[Any]) -> str:
    return orjson.dumps(entry, option=orjson.OPT_SERIALIZE_NUMPY).decode()


def _pseudonym(user: str) -> str:
    return hashlib.sha256(user.encode()).hexdigest()
