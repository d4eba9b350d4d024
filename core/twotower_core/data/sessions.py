"""The event log as sessions: each is a request, and the items that were then chosen."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import Dataset
from twotower_core.data.event_log import EventLog
from twotower_core.data.history import History
from twotower_core.data.request_batch import Requests
from twotower_core.ragged import offsets_of, owners_of, take_rows
from twotower_core.spec import Spec


@dataclass(frozen=True)
class Sessions:
    """Some sessions. A visit with a change of shelf or search is several, with one start."""

    requests: Requests  # Timed at the session's start.
    user: Ints
    history_end: Ints  # The position in the log of the user's first event at that time.
    offsets: Ints
    events: Ints  # Ragged: the positions in the log of each session's events.

    @classmethod
    def of(
        cls,
        spec: Spec,
        dataset: Dataset,
        log: EventLog,
        catalogue: Catalogue,
        profiles: Mapping[str, pl.Series],
    ) -> Self:
        """Every session, in order of time."""
        user = owners_of(log.offsets)
        begins = (np.diff(user, prepend=-1) != 0) | (np.diff(log.time, prepend=0) != 0)
        moment = np.flatnonzero(begins)[np.cumsum(begins) - 1]
        start = pl.col("moment")
        if spec.events.session:
            in_session = start.min().over("user", "session")
            start = pl.when(pl.col("session").is_null()).then(start).otherwise(in_session)
        named = dataset.events.select("session", "group", "query", user=user, moment=moment)
        keys = named.select("group", "query", "session", start=start).with_row_index("event")
        key = ["start", *(name for name in keys.columns[1:4] if keys[name].count())]
        keys = keys.with_columns(time=log.time[keys["start"].to_numpy()])
        keys = keys.select("time", *key, "event").sort("time", *key, "event")
        sizes = keys.select(pl.struct(key).rle().struct.field("len")).to_series()

        offsets = offsets_of(sizes.cast(pl.Int64).to_numpy())
        events = keys["event"].cast(pl.Int64).to_numpy()
        first, history_end = events[offsets[:-1]], keys["start"].to_numpy()[offsets[:-1]]
        context = [*spec.events.feature_columns, *(["query"] if spec.events.query else [])]
        columns = {name: dataset.events[name].gather(first) for name in context}
        columns |= {name: column.gather(user[first]) for name, column in profiles.items()}
        requests = Requests(
            time=log.time[history_end],
            lat=log.lat[first],
            lon=log.lon[first],
            max_km=np.full(len(first), np.inf, np.float32),
            group=catalogue.shelves.codes(dataset.events["group"].gather(first)),
            columns=columns,
        )
        return cls(requests, user[first], history_end, offsets, events)

    def __len__(self) -> int:
        return len(self.user)

    def take(self, rows: Ints) -> Self:
        offsets, at = take_rows(self.offsets, rows)
        return type(self)(
            self.requests.take(rows),
            self.user[rows],
            self.history_end[rows],
            offsets,
            self.events[at],
        )

    def history(self, log: EventLog, limit: int) -> History:
        return log.history(self.user, self.history_end, limit)
