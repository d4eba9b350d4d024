"""The events since the accepted export, against those just before them.

A fault that began yesterday is too small a part of the log to show in the table as a whole.
Of a large log, the events of the export's sample of users are looked at.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from math import log10

import polars as pl

from twotower_core.spec import Spec
from twotower_core.spec.signature import KindName
from twotower_features.store.staged import Export
from twotower_features.validation.columns import (
    REPLACED,
    SHRUNK,
    UNIFORM,
    Change,
    ColumnSummary,
    optional_columns,
)
from twotower_features.validation.measures import Measure
from twotower_features.validation.out_of_reach import Reach
from twotower_features.validation.samples import sample

_TABLE = "new events"
_SAMPLE = 2000
_EARLIER_STRETCHES = 200
_MOST_EMPTIED = 0.9
_MOST_SHRUNK = log10(50)  # A temperature may fall close to zero.
_MORE_OUT_OF_REACH = 0.3
_SHARED = 0.15  # Cohen's kappa, between one user's value and the next user's.
_ENOUGH = 30  # Users, or pairs of user and item.
_HABIT = 0.2  # A lower share of repeats is too faint to be missed.
_HABIT_KEPT = 0.25


def delisted_share(export: Export, since: datetime | None) -> float:
    """The share of the newest pairs of user and item whose item is not in the catalogue.

    They are those `since` a time if there are enough, and otherwise those of the last tenth.
    """
    delisted = export.delisted
    if delisted.is_empty():
        return 0.0
    listed = export.sample.events.select(delisted.columns)
    log = pl.concat([listed.with_columns(gone=False), delisted.with_columns(gone=True)])
    time = pl.col("time")
    tenth = time >= time.quantile(0.9, "lower")
    for newest in (time > since, tenth) if since else (tenth,):
        if (pairs := log.filter(newest).unique(["user", "item"])).height >= _ENOUGH:
            return float(pairs["gone"].to_numpy().mean())
    return 0.0


@dataclass(frozen=True)
class NewEvents:
    spec: Spec
    export: Export
    since: datetime  # The end of the accepted export.
    changed_at: datetime | None  # Events up to here may differ by a change that was accepted.

    def measures(self) -> Iterator[Measure]:
        new, earlier = self._stretch(0), self._stretch(1)
        if self.changed_at:
            earlier = earlier.filter(pl.col("time") > self.changed_at)
        if new.is_empty() or earlier.is_empty():
            return
        for name, kind in optional_columns(self.spec.events).items():
            for change in _changes(earlier, new, name, kind):
                limit = _limit(change)
                if change.size > limit:
                    if change.respect == UNIFORM and self._is_shared(name):
                        continue
                    if change.respect == REPLACED and self._is_familiar(new, name, kind):
                        continue
                    limit = max(limit, 2 * self._usual(name, kind, change.respect))
                title = f"`{name}` {change.respect}"
                yield Measure(_TABLE, title, change.size, change.detail, most=limit)
        yield from self._reach(earlier, new)
        yield from self._repeats(earlier, new)

    @cached_property
    def _newest_first(self) -> pl.Series:
        return self.export.sample.events["time"].arg_sort(descending=True)

    @cached_property
    def _count(self) -> int:
        return int((self.export.sample.events["time"] > self.since).sum())

    def _stretch(self, back: int) -> pl.DataFrame:
        """A sample of the new events, or of as many events that lie some such stretches back."""
        rows = self._newest_first.slice(back * self._count, self._count)
        rows = rows.sample(min(len(rows), _SAMPLE), seed=0)
        return sample(self.export.sample.events[rows])

    def _is_shared(self, name: str) -> bool:
        """Whether users who come at the same time tend to share a value, such as the weather."""
        rows = self._newest_first.slice(self._count, _SAMPLE)
        events = self.export.sample.events.select("user", value=name)[rows].drop_nulls()
        user, value = pl.col("user"), pl.col("value").hash()
        alike, by_chance = (
            events.filter(user != user.shift())
            .select(
                alike=(value == value.shift()).mean(),
                by_chance=((value.unique_counts() / pl.len()) ** 2).sum(),
            )
            .row(0)
        )
        return bool((alike or 0) - by_chance > _SHARED * (1 - by_chance))

    def _is_familiar(self, new: pl.DataFrame, name: str, kind: KindName | None) -> bool:
        """Whether most of the new values have occurred at some earlier time."""
        past = sample(self.export.sample.events.filter(pl.col("time") <= self.since))
        known, now = (ColumnSummary.of(each, name, kind).tokens for each in (past, new))
        return 2 * len(now & known) > len(now)

    def _usual(self, name: str, kind: KindName | None, respect: str) -> float:
        """How far a column has moved between earlier stretches, as the weather does.

        Of many, the largest move does not count: it may be a change that was accepted.
        """
        whole = min(len(self._newest_first) // self._count, _EARLIER_STRETCHES)
        columns = [ColumnSummary.of(self._stretch(back), name, kind) for back in range(1, whole)]
        sizes = sorted(
            change.size
            for later, earlier in pairwise(columns)
            for change in earlier.changes_to(later, _MOST_EMPTIED)
            if change.respect == respect
        )
        return sizes[-2] if len(sizes) > 10 else max(sizes, default=0)

    def _reach(self, earlier: pl.DataFrame, new: pl.DataFrame) -> list[Measure]:
        before, now = (Reach.of(self.spec, self.export.sample, each) for each in (earlier, new))
        return now.against(before, _TABLE, _MORE_OUT_OF_REACH)

    def _repeats(self, earlier: pl.DataFrame, new: pl.DataFrame) -> Iterator[Measure]:
        """Users return to what they have had, so long as items keep their ids."""
        before, now = (self._repeat_shares(each) for each in (earlier, new))
        if min(len(before), len(now)) < _ENOUGH:
            return
        usual, found = float(before.to_numpy().mean()), float(now.to_numpy().mean())
        if usual >= _HABIT:
            detail = f"{found:.0%} of returning users' choices are repeats, and {usual:.0%} were"
            name = "item ids have not been permuted or renumbered"
            yield Measure(_TABLE, name, found, detail, least=_HABIT_KEPT * usual)

    def _repeat_shares(self, stretch: pl.DataFrame) -> pl.Series:
        """For each returning user, the share of events whose item they had before the stretch."""
        past = self.export.sample.events.lazy().filter(
            pl.col("time") < stretch["time"].min(), pl.col("user").is_in(stretch["user"].implode())
        )
        had = past.select("user", "item", repeat=True).unique().collect()
        chosen = stretch.join(had, on="user", how="semi").join(had, on=["user", "item"], how="left")
        return chosen.group_by("user").agg(pl.col("repeat").fill_null(False).mean())["repeat"]


def _changes(
    earlier: pl.DataFrame, new: pl.DataFrame, name: str, kind: KindName | None
) -> Iterator[Change]:
    before, now = (ColumnSummary.of(each, name, kind) for each in (earlier, new))
    return before.changes_to(now, _MOST_EMPTIED)


def _limit(change: Change) -> float:
    return max(change.limit, _MOST_SHRUNK) if change.respect == SHRUNK else change.limit
