"""The stored tables as a `ShardedMarket`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import Any, Self

import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import to_datetime
from twotower_core.data.dataset import EVENTS, ITEMS, USERS, Dataset, conform
from twotower_core.data.feature_log import FeatureLog
from twotower_core.data.market import Market
from twotower_core.runtime.executor import Executor, in_process
from twotower_core.runtime.storage import Storage
from twotower_core.spec import Spec
from twotower_features.store.files import load
from twotower_features.store.manifest import StoredTables
from twotower_features.store.states import State, drawn, in_state
from twotower_features.store.tally import Tally
from twotower_features.time_precision import Precision
from twotower_features.user_ranges import EVERYONE, UserRange

_FILES = ("item_logs", "user_logs", "item_values")


@dataclass(frozen=True)
class FeastFeatures:
    """What a `Dataset` has of the company's Feast repository."""

    item_logs: tuple[FeatureLog, ...] = ()
    user_logs: tuple[FeatureLog, ...] = ()
    item_values: pl.DataFrame | None = None  # Today's, in the order of the items.

    def save(self, folder: Storage) -> None:
        values = () if self.item_values is None else (self.item_values,)
        for name, frames in zip(_FILES, (self.item_logs, self.user_logs, values), strict=True):
            for number, frame in enumerate(frames):
                with folder.writing(f"{name}-{number:04}.parquet", durable=False) as file:
                    frame.write_parquet(file)

    @classmethod
    def load(cls, folder: Storage) -> Self:
        files = folder.children()
        items, users, values = (
            tuple(load(folder, file) for file in files if file.startswith(name)) for name in _FILES
        )
        return cls(items, users, *values)


@dataclass(frozen=True)
class StoredMarket:
    spec: Spec
    storage: Storage
    tables: StoredTables
    executor: Executor = in_process
    feast: FeastFeatures = FeastFeatures()
    until: int | None = None  # Events from this time on are left out.

    def __getstate__(self) -> dict[str, Any]:
        """What another machine needs: none of what was read, and none of the spec's paths."""
        state = {field.name: getattr(self, field.name) for field in fields(self)}
        return state | {"spec": self.spec.without_paths(), "executor": in_process}

    def unload(self) -> None:
        """Let go of the sample, unless it is all there is. It is read again when it is needed."""
        if self.sample_share < 1:
            vars(self).pop("sample", None)

    def before(self, time: int) -> Self:
        """The market as it was just before a time."""
        return self if self.end <= time else replace(self, until=time)

    @cached_property
    def tally(self) -> Tally:
        """The counts of all events, whatever `until` is."""
        return self.tables.events.read_tally(self.storage)

    @cached_property
    def items(self) -> pl.DataFrame:
        """`Dataset.items`. Without a catalogue, they are those of the events."""
        stored = self.tables.catalogue
        items = load(self.storage, stored.items) if stored else self.tally.items.to_frame("id")
        items = conform(items, ITEMS, self.spec.item_features).sort("id")
        return items if self.feast.item_values is None else items.hstack(self.feast.item_values)

    @cached_property
    def catalogue(self) -> Catalogue:
        return Catalogue.of(self.items, self.spec.timezone)

    @cached_property
    def end(self) -> int:
        """Just after the newest event, or 0 if there is none."""
        ends = [0]
        for shard in (each for each in self.tables.events.shards if each.last_used):
            last = shard.last_used
            if self.until is not None and last and last >= self.until:
                last = (
                    self.events(shard.users, ["user", "time"])
                    .select(pl.max("time").dt.epoch("us"))
                    .item()
                )
            ends.append(last + 1 if last else 0)
        return max(ends)

    @property
    def precision(self) -> Precision:
        return self.tables.events.sources.precision(self.spec.timezone)

    @property
    def shards(self) -> list[UserRange]:
        return [shard.users for shard in self.tables.events.shards]

    @property
    def sample_share(self) -> float:
        return self.tables.events.sample_share

    @cached_property
    def sample(self) -> Market:
        rows = self.tables.events.read_sample(self.storage).filter(self._is_used)
        events = rows.select(self._columns)
        return self._market(
            events, EVERYONE if self.sample_share == 1 else UserRange.of(events["user"].unique())
        )

    def map[Result](self, function: Callable[[Market], Result]) -> Iterator[Result]:
        if len(self.shards) == 1 and self.sample_share == 1:
            return iter([function(self.sample)])
        return self.executor(partial(self._of_shard, function), enumerate(self.shards))

    def gather(self, share: float, since: int | None = None) -> Market:
        if share <= self.sample_share:
            return self.sample
        drawn_events = partial(self._drawn_events, share, since)
        events = pl.concat(self.executor(drawn_events, ((each,) for each in self.shards)))
        return self._market(events, UserRange.of(events["user"].unique()))

    def of_users(self, ids: pl.Series) -> Market:
        return self.sample if self.sample_share == 1 else self.part(UserRange.of(ids))

    def part(self, users: UserRange) -> Market:
        return self._market(self.events(users), users)

    def events(
        self, users: UserRange, columns: Sequence[str] | None = None, where: pl.Expr | None = None
    ) -> pl.DataFrame:
        """Some users' rows of `Dataset.events`. `columns` has `user` among them."""
        wanted = self._is_used if where is None else self._is_used & where
        return self.tables.events.read(self.storage, users, wanted, columns or self._columns)

    def profiles(self, users: UserRange) -> pl.DataFrame:
        """Some users' rows of `Dataset.users`."""
        table = self.tables.users
        rows = table.read(self.storage, users, in_state(State.USED)) if table else pl.DataFrame()
        return conform(rows.rename({"user": "id"}, strict=False), USERS, self.spec.user_features)

    @property
    def _columns(self) -> list[str]:
        return [*EVENTS, *self.spec.events.feature_columns]

    @property
    def _is_used(self) -> pl.Expr:
        used = in_state(State.USED)
        return used if self.until is None else used & (pl.col("time") < to_datetime(self.until))

    def _market(self, events: pl.DataFrame, users: UserRange) -> Market:
        logs = tuple(log.filter(users.holds("id")) for log in self.feast.user_logs)
        dataset = Dataset(
            events.rechunk(), self.items, self.profiles(users), self.feast.item_logs, logs
        )
        return Market(self.spec, dataset, self)

    def _of_shard[Result](
        self, function: Callable[[Market], Result], number: int, users: UserRange
    ) -> Result:
        return function(replace(self.part(users), shard=number))

    def _drawn_events(self, share: float, since: int | None, users: UserRange) -> pl.DataFrame:
        events = self.events(users, where=drawn(share))
        if since is None:
            return events
        return events.filter(pl.max("time").over("user") >= to_datetime(since))
