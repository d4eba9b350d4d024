"""A history as the query tower reads it. A habit is one user's past events with one item.

Shapes: B requests, E events, P habits.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import DAY, MINUTES_IN_WEEK, local_minutes, zones_at
from twotower_core.data.history import History
from twotower_core.data.request_batch import Requests
from twotower_core.geo.distance import EARTH_RADIUS_KM
from twotower_core.model.event_features import EVENT_FEATURES, event_features
from twotower_core.model.input_layout import InputLayout
from twotower_core.ragged import offsets_of

# Both begin with the features of the newest event: the habit's, or the whole history's.
HABIT_FEATURES = InputLayout(
    *EVENT_FEATURES, "repeats", "last interval", "all intervals", "mean interval", "item distance"
)
REQUEST_FEATURES = InputLayout(
    *EVENT_FEATURES,
    *("history length", "distinct items", "has history"),
    *(f"{wave} {cycle}" for cycle in ("24 h", "12 h", "8 h", "week") for wave in ("cos", "sin")),
)

_NEWEST_EVENT = slice(len(EVENT_FEATURES))
_INTERVALS = HABIT_FEATURES.span("repeats", "mean interval")
_ITEM_DISTANCE = HABIT_FEATURES["item distance"]
_LOG_SCALED = HABIT_FEATURES.span("repeats", "item distance")
_LENGTH, _DISTINCT_ITEMS, _HAS_HISTORY = (
    REQUEST_FEATURES[name] for name in ("history length", "distinct items", "has history")
)
_LOCAL_TIME = REQUEST_FEATURES.span("cos 24 h", "sin week")

# Training pools a sample of each history: mostly its newest events, and about so many others.
NEWEST, SAMPLED = 8, 64

_OLDEST_DAYS = 5 * 365
_NEAR_KM = 0.1
_RADIANS_A_MINUTE = np.repeat([7, 14, 21, 1], 2) * (2 * np.pi / MINUTES_IN_WEEK)
_PHASES = np.tile([0, np.pi / 2], 4)


@dataclass(frozen=True)
class HistorySampling:
    """Which habits a training batch keeps: those of the items on offer, and a sample of others."""

    offered: Ints
    dropout: float  # The least chance of a habit being left out of the sample.
    random: np.random.Generator


@dataclass(frozen=True)
class HistoryFeatures:
    """The histories of some requests, grouped by item."""

    offsets: Ints  # [B + 1]
    rows: Ints  # [P], ragged: each request's items, ascending.
    per_habit: Floats  # [P, HABIT_FEATURES]
    pooled: Ints  # The habits that make up the user's taste.
    sample_weight: Floats  # One over each one's chance of being in the sample.
    per_request: Floats  # [B, REQUEST_FEATURES]
    per_event: Floats  # [E, EVENT_FEATURES]
    starts: Ints  # [P + B + 1]
    events: Ints  # Ragged: the events of each habit, and then all those of each request.
    weight: Floats  # Their kinds' weights.

    @classmethod
    def of(
        cls,
        catalogue: Catalogue,
        requests: Requests,
        minute: Ints,
        history: History,
        sampling: HistorySampling | None = None,
    ) -> Self:
        """The features of each request's history. `minute` is each one's `local_minute`."""
        count, lengths = len(requests), history.offsets[1:] - history.offsets[:-1]
        owner, index = np.arange(count).repeat(lengths), np.arange(len(history.item))
        position = index - history.offsets[:-1].repeat(lengths)
        days = (requests.time.repeat(lengths) - history.time).astype(np.float32) / DAY
        np.minimum(np.maximum(days, 0, out=days), _OLDEST_DAYS, out=days)
        per_event = event_features(requests, minute, history, position, days)

        events, starts = _runs(owner * len(catalogue) + history.item)
        newest, sizes = events[starts[:-1]], starts[1:] - starts[:-1]
        variety = np.bincount(owner[newest], minlength=count)
        pooled, sample_weight = index[: len(newest)], np.ones(len(newest), np.float32)
        if sampling:
            chance = SAMPLED * sizes / lengths.repeat(variety) + NEWEST / (1 + position[newest])
            chance = np.minimum(chance, 1 - sampling.dropout, dtype=np.float32)
            drawn = sampling.random.random(len(chance), np.float32) < chance
            kept = drawn | np.isin(history.item[newest], sampling.offered, kind="table")
            pooled, sample_weight = drawn.compress(kept).nonzero()[0], 1 / chance.compress(drawn)
            events, newest = events.compress(kept.repeat(sizes)), newest.compress(kept)
            starts = offsets_of(sizes.compress(kept))
        whose, rows = owner[newest], history.item[newest].astype(np.int64)

        per_habit = np.zeros((len(HABIT_FEATURES), len(newest)), np.float32)
        per_event.take(newest, axis=1, out=per_habit[_NEWEST_EVENT], mode="clip")
        per_habit[_INTERVALS] = _intervals(days[events], starts)
        if catalogue.located:
            apart = catalogue.points.take(rows, axis=0) - requests.points.take(whose, axis=0)
            chord = np.sqrt(np.einsum("px,px->p", apart, apart))
            per_habit[_ITEM_DISTANCE] = np.fmax(chord, 0) * (EARTH_RADIUS_KM / _NEAR_KM)
        per_habit[_LOG_SCALED] = np.log(1 + per_habit[_LOG_SCALED]) / 2

        everything = np.concatenate([events, index])
        return cls(
            offsets=whose.searchsorted(np.arange(count + 1)),
            rows=rows,
            per_habit=per_habit.T,
            pooled=pooled,
            sample_weight=sample_weight,
            per_request=_request_features(minute, history.offsets, variety, per_event),
            per_event=per_event.T,
            starts=np.concatenate([starts[:-1], len(events) + history.offsets]),
            events=everything,
            weight=history.weight.astype(np.float32)[everything],
        )


def local_minute(requests: Requests, timezone: str) -> Ints:
    """The minute of the week on the clocks where each request was made."""
    return local_minutes(requests.time, *zones_at(requests.lat, requests.lon, timezone))


def _runs(keys: Ints) -> tuple[Ints, Ints]:
    """A stable order of some keys, and the offsets of its runs of equal ones."""
    bits = len(keys).bit_length()
    packed = keys << bits | np.arange(len(keys))  # Sorting these is far faster than `argsort`.
    packed.sort()
    keys = packed >> bits
    begins = np.ones(len(keys) + 1, bool)
    np.not_equal(keys[1:], keys[:-1], out=begins[1:-1])
    return packed & ((1 << bits) - 1), begins.nonzero()[0]


def _intervals(days: Floats, starts: Ints) -> list[Floats]:
    """Each habit's number of repeats, and the days of its last interval, of all, and their mean."""
    newest, oldest = starts[:-1], starts[1:] - 1
    repeats, span = (oldest - newest).astype(np.float32), days[oldest] - days[newest]
    last = days[np.minimum(newest + 1, oldest)] - days[newest]
    return [repeats, last, span, span / np.maximum(repeats, 1)]


def _request_features(minute: Ints, offsets: Ints, variety: Ints, per_event: Floats) -> Floats:
    features = np.zeros((len(minute), len(REQUEST_FEATURES)), np.float32)
    lengths = offsets[1:] - offsets[:-1]
    known = lengths > 0
    features[known, _NEWEST_EVENT] = per_event.T[offsets[:-1][known]]
    features[:, _LENGTH] = np.log1p(lengths) / 2
    features[:, _DISTINCT_ITEMS] = np.log1p(variety) / 2
    features[:, _HAS_HISTORY] = known
    features[:, _LOCAL_TIME] = np.cos(minute[:, None] * _RADIANS_A_MINUTE - _PHASES)
    return features
