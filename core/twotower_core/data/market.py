"""A dataset in the form that training, evaluation and indexing work on."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import Dataset
from twotower_core.data.event_log import EventLog
from twotower_core.data.feature_log import values_as_of
from twotower_core.data.sessions import Sessions
from twotower_core.data.user_limits import within_daily_limits
from twotower_core.spec import Spec


@dataclass(frozen=True)
class Market:
    """A dataset with its catalogue, event log and sessions, each built when first asked for."""

    spec: Spec
    dataset: Dataset

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue.of(self.dataset.items, self.spec.timezone)

    @cached_property
    def log(self) -> EventLog:
        return EventLog.of(self.spec, self.dataset.events, self.catalogue)

    @cached_property
    def profiles(self) -> dict[str, pl.Series]:
        """Each user feature, in the order of `log.user_ids`."""
        everyone = self.log.user_ids.to_frame("id")
        joined = everyone.join(self.dataset.users, on="id", how="left", maintain_order="left")
        return {name: joined[name] for name in self.spec.user_features}

    @cached_property
    def sessions(self) -> Sessions:
        sessions = Sessions.of(self.spec, self.dataset, self.log, self.catalogue, self.profiles)
        requests = sessions.requests
        columns = {**requests.columns, **self.user_values(sessions.user, requests.time)}
        return replace(sessions, requests=replace(requests, columns=columns))

    def user_values(self, users: Ints, time: Ints) -> dict[str, pl.Series]:
        """The Feast features of some of the log's users, each as known before a time."""
        logs = self.dataset.user_logs
        return values_as_of(logs, self.log.user_ids.gather(users), time) if logs else {}

    def catalogue_at(self, time: int) -> Catalogue:
        """The catalogue with its Feast features as known before a time, in place of today's."""
        catalogue, names = self.catalogue, self.spec.signature.items.feast_columns
        if not names:
            return catalogue
        past = values_as_of(self.dataset.item_logs, catalogue.ids, np.full(len(catalogue), time))
        return replace(catalogue, items=catalogue.items.with_columns(past[name] for name in names))

    @cached_property
    def counted(self) -> Bools:
        """Whether each event of the log counts towards popularity, training and evaluation."""
        return within_daily_limits(self.log)

    @cached_property
    def counted_sessions(self) -> Sessions:
        """The sessions that have an event which counts."""
        sessions = self.sessions
        counts = np.logical_or.reduceat(self.counted[sessions.events], sessions.offsets[:-1])
        return sessions if counts.all() else sessions.take(np.flatnonzero(counts))

    @property
    def end(self) -> int:
        """Just after the newest event. Exports lag the clock, so "recent" is counted from here."""
        return int(self.log.time.max()) + 1
