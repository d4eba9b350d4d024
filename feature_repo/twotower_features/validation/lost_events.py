"""The past that an export holds, and whether the next one still holds it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from heapq import nlargest
from itertools import accumulate, chain, islice, repeat
from math import ceil, sqrt
from typing import Self

import numpy as np
from pydantic import BaseModel

from twotower_core.data.clock import DAY, to_datetime
from twotower_features.store.shard import LATEST_USERS
from twotower_features.store.tally import BUCKETS, Tally
from twotower_features.validation.measures import Measure, faded

_RECENT = timedelta(days=28)
_CANCELLATIONS = 2  # The newest orders of so many users may be gone from a sound export.
_KEPT = 0.75
_KEPT_WHEN_ROLLING = 0.55  # In a quiet spell its start moves on, while its end stands still.
_KEPT_ON_SHARED_DAYS = 0.9
_KEPT_ON_ANY_DAY = 0.5
_BUSY_DAY = 10  # Users.
_AGREEMENT = 0.8
_ENOUGH_PAIRS = 30
_ZONES_APART = timedelta(hours=26)


class Day(BaseModel):
    users: int
    sketch: list[int]  # A count sketch of the distinct pairs of user and item, which names neither.


class EventSummary(BaseModel):
    """The events of an export, by UTC day. Erased users and retracted events are not among them."""

    daily_events: dict[date, float]
    last_event: datetime
    recent: dict[date, Day] = {}
    last_seen: list[datetime] = []  # The newest event of each of the latest users, newest first.
    heaviest: list[int] = []  # The event counts of the most active users, largest first.
    erasures: int | None = None
    withheld: int = 0
    rolls: bool = False  # Whether old days have been dropped as new ones came.

    @classmethod
    def of(
        cls,
        tally: Tally,
        last_seen: Iterable[int],
        end: datetime,
        erasures: int,
        withheld: int,
        since: date = date.max,
    ) -> Self:
        """`end` is the newest event before any was withheld. Days are sketched `since` a date."""
        newest = list(map(to_datetime, nlargest(LATEST_USERS, last_seen)))
        end = max([end, *newest[:1]])
        start, sketches = min(since, end.date() - _RECENT), tally["sketch"]
        recent = {
            _date(day): Day(
                users=users, sketch=[sketches.get(day * BUCKETS + at, 0) for at in range(BUCKETS)]
            )
            for day, users in tally["visitors"].items()
            if _date(day) >= start
        }
        sizes = (repeat(events, users) for events, users in reversed(tally["activity"].items()))
        return cls(
            daily_events={_date(day): events for day, events in tally["events"].items()},
            last_event=end,
            recent=recent,
            last_seen=newest,
            heaviest=list(islice(chain.from_iterable(sizes), LATEST_USERS)),
            erasures=erasures,
            withheld=withheld,
        )

    def before(self, end: datetime) -> Self:
        """The part before a time: the whole days, and the users last seen by then."""
        if self.last_event < end:
            return self
        day, last_seen = end.astimezone(UTC).date(), [at for at in self.last_seen if at < end]
        return self.model_copy(
            update={
                "daily_events": {at: count for at, count in self.daily_events.items() if at < day},
                "recent": {at: each for at, each in self.recent.items() if at < day},
                "last_seen": last_seen,
                "last_event": last_seen[0] if last_seen else end,
            }
        )

    def trimmed(self) -> Self:
        """Without the sketches of days that are no longer recent."""
        start = self.last_event.date() - _RECENT
        recent = {day: each for day, each in self.recent.items() if day >= start}
        return self.model_copy(update={"recent": recent})

    @property
    def first_day(self) -> date:
        """The day on which the events begin, but for the oldest 1%, which may be strays."""
        days = sorted(self.daily_events)
        totals = list(accumulate(self.daily_events[day] for day in days))
        started = (day for day, total in zip(days, totals, strict=True) if total > totals[-1] / 100)
        return next(started, self.last_event.date())


def _date(day: int) -> date:
    return to_datetime(day * DAY).date()


def last_seen_of(daily_events: dict[date, float], last_event: datetime) -> list[datetime]:
    """The least that daily counts prove: someone was seen on each day."""
    days = sorted(daily_events, reverse=True)[1:LATEST_USERS]
    return [last_event, *(datetime.combine(day, time(), UTC) for day in days)]


@dataclass(frozen=True)
class HistoryChange:
    """An export's history against that of an accepted one."""

    before: EventSummary
    now: EventSummary
    rezoned: bool  # The time zone was edited, so events may have moved to a neighbouring day.

    @cached_property
    def days_on(self) -> int:
        """How many days the end of the export has advanced."""
        return max((self.now.last_event.date() - self.before.last_event.date()).days, 0)

    @cached_property
    def erased(self) -> int:
        """How many users were erased between the two."""
        if self.before.erasures is None or self.now.erasures is None:
            return 0
        return max(self.now.erasures - self.before.erasures, 0)

    @cached_property
    def excused(self) -> int:
        """The most events that erasures and retractions can have taken.

        Nothing says who the erased users were, so they are taken for the most active.
        """
        heaviest = self.before.heaviest or [0]
        erased = sum(heaviest[: self.erased]) + heaviest[-1] * max(self.erased - len(heaviest), 0)
        return max(erased, self.now.withheld - self.before.withheld)

    def end(self, name: str = "the export ends no earlier than the last") -> Measure:
        lost = len(self._seen_after_end)
        detail = (
            f"it ends at {self.now.last_event:%Y-%m-%d %H:%M} UTC, and the last one ended at "
            f"{max([self.before.last_event, *self._seen_after_end]):%Y-%m-%d %H:%M} UTC"
        )
        return Measure("events", name, lost, detail, most=_CANCELLATIONS + self.erased)

    def size(self) -> Measure:
        before = sum(self._not_rolled_off.values())
        now = sum(self.now.daily_events.values())
        share = _KEPT_WHEN_ROLLING if self.before.rolls else _KEPT
        return self._at_least("the table has not shrunk", now, before, share)

    def overlap(self) -> Iterator[Measure]:
        """The measures of the days that both cover, from the new export's second."""
        margin, last = timedelta(days=2 * self.rezoned), self.before.last_event.date()
        first = self.now.first_day + margin
        days = {
            day: count
            for day, count in self.before.daily_events.items()
            if first < day <= last - margin
        }
        now = {day: self.now.daily_events.get(day, 0) for day in days}
        if last in days:  # It has grown since, which must not hide a loss.
            now[last] = min(now[last], days[last])
        name = "the days of the previous export are still there"
        yield self._at_least(name, sum(now.values()), sum(days.values()), _KEPT_ON_SHARED_DAYS)
        if not self.rezoned:
            recent = {day: each for day, each in self.before.recent.items() if day > first}
            yield from self._emptiest_day(recent)
            yield from self._agreement({day: each for day, each in recent.items() if day < last})

    def carried(self) -> EventSummary:
        """The new history, which still answers for the losses that were tolerated."""
        counts = self.now.daily_events
        losses = {
            day: count - counts.get(day, 0)
            for day, count in self._not_rolled_off.items()
            if count > counts.get(day, 0)
        }
        owed = max(1 - self.excused / sum(losses.values()), 0) if losses else 0
        held = {
            day: count
            for day, loss in losses.items()
            if (count := faded(counts.get(day, 0), owed * loss, self.days_on)) >= 0.5
        }
        unseen = self._seen_after_end[self.erased :]
        last_seen = [*unseen, *self.now.last_seen][:LATEST_USERS]
        dropped = min(counts, default=date.min) > min(self.before.daily_events, default=date.max)
        rolls = self.before.rolls or (dropped and self.days_on > 0 and not self.excused)
        return self.now.model_copy(
            update={"daily_events": counts | held, "last_seen": last_seen, "rolls": rolls}
        )

    @cached_property
    def _seen_after_end(self) -> list[datetime]:
        end = self.now.last_event + self.rezoned * _ZONES_APART
        return [at for at in self.before.last_seen if at > end]

    @cached_property
    def _not_rolled_off(self) -> dict[date, float]:
        """The earlier days that a rolling window would still hold, with some to spare."""
        start = self.before.first_day + timedelta(days=ceil(1.25 * self.days_on))
        days = self.before.daily_events
        return {day: count for day, count in days.items() if day >= start or not self.days_on}

    def _at_least(self, name: str, now: float, before: float, share: float) -> Measure:
        due = max(before - self.excused, 0)
        least = max(ceil(min(share * due, due - _CANCELLATIONS)), 0)
        detail = f"found {now:,.0f} rows, and expected at least {least:,} of {before:,.0f}"
        return Measure("events", name, now, detail, least=least)

    def _emptiest_day(self, days: dict[date, Day]) -> Iterator[Measure]:
        spared = max(self.erased, self.now.withheld - self.before.withheld)
        now = {day: each.users for day, each in self.now.recent.items()}
        kept = {
            day: (now.get(day, 0) + spared) / each.users
            for day, each in days.items()
            if each.users >= _BUSY_DAY
        }
        if kept:
            day = min(kept, key=kept.__getitem__)
            detail = f"{day} has {now.get(day, 0):,} users, and it had {days[day].users:,}"
            name = "no recent day has emptied"
            yield Measure("events", name, kept[day], detail, least=_KEPT_ON_ANY_DAY)

    def _agreement(self, days: dict[date, Day]) -> Iterator[Measure]:
        """The share of each day's smaller set of pairs that is in the larger, as sketches tell."""
        if not (shared := [day for day in days if day in self.now.recent]):
            return
        before = np.array([days[day].sketch for day in shared], float)
        now = np.array([self.now.recent[day].sketch for day in shared], float)
        smaller, larger = np.sort([(before**2).sum(1), (now**2).sum(1)], axis=0)
        if (pairs := smaller.sum()) >= _ENOUGH_PAIRS:
            agreement = float(np.clip((before * now).sum() / pairs, 0, 1))
            error = sqrt((smaller * (larger - smaller)).sum() / BUCKETS) / pairs
            detail = (
                f"about {agreement:.0%} of the pairs of user and item on shared days are as before"
            )
            name = "user and item ids have not been permuted or renumbered"
            yield Measure("events", name, agreement, detail, least=min(_AGREEMENT, 1 - 5 * error))
