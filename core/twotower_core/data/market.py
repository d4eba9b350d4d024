"""Users' events in the form that training, evaluation and indexing work on.

A `Market` is in memory. A `ShardedMarket` may be of any size: it is a `Market` for each shard.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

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


class ShardedMarket(Protocol):
    """All users, in shards. Each user's events and profile are whole in one of them."""

    @property
    def spec(self) -> Spec: ...

    @property
    def catalogue(self) -> Catalogue: ...

    @property
    def end(self) -> int:
        """Just after the newest event. Exports lag the clock, so "recent" is counted from here."""

    @property
    def sample(self) -> Market:
        """Users drawn at random, who fit in memory. In a small market they are everyone."""

    @property
    def sample_share(self) -> float:
        """The share of all users that is in the sample."""

    def map[Result](self, function: Callable[[Market], Result]) -> Iterator[Result]:
        """A function of each shard, in order. It may run elsewhere: see `Executor`."""

    def gather(self, share: float, since: int | None = None) -> Market:
        """At least a random share of the users, or of those with an event from some time on."""

    def of_users(self, ids: pl.Series) -> Market:
        """At least these users."""


@dataclass(frozen=True)
class Market:
    """A dataset with its catalogue, event log and sessions, each built when first asked for.

    It is also a `ShardedMarket` of one shard.
    """

    spec: Spec
    dataset: Dataset
    part_of: ShardedMarket | None = None  # Set if these are some of a larger market's users.
    shard: int = 0  # Their number in that, if they are one of its shards.

    sample_share = 1.0

    @property
    def whole(self) -> ShardedMarket:
        """All users, over whom popularity and the like are counted."""
        return self.part_of or self

    @property
    def sample(self) -> Self:
        return self

    def map[Result](self, function: Callable[[Market], Result]) -> Iterator[Result]:
        yield function(self)

    def gather(self, share: float, since: int | None = None) -> Self:
        return self

    def of_users(self, ids: pl.Series) -> Self:
        return self

    @cached_property
    def catalogue(self) -> Catalogue:
        if self.part_of:
            return self.part_of.catalogue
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
        return self.part_of.end if self.part_of else int(self.log.time.max()) + 1
