"""The recall benchmark's protocol, for twotower and the peers alike. It shares no code with either.

A session is one user's events at one time. Evenly spread sessions of a task's later events are
put as questions, in time order, and each method knows the user's events up to that moment.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import yaml

K = 100
DAY = 86_400
EARTH_RADIUS_KM = 6371.0088
VALIDATION_SHARE = 0.1


@dataclass(frozen=True)
class FeedQuery:
    """What a method may know when it is asked. An item is its row in `Task.items`."""

    position: int  # How many of the task's later events came before.
    user: str
    second: int
    place: dict[str, float]
    km: np.ndarray | None  # To every item.
    reach: np.ndarray  # The rows that may be offered.
    history: np.ndarray  # The user's earlier items, oldest first.
    history_seconds: np.ndarray

    def rows(self, only_new: bool) -> np.ndarray:
        return self.reach[~np.isin(self.reach, self.history)] if only_new else self.reach


# Gives the feed of `K` rows; if told to, among the items new to the user.
Method = Callable[[FeedQuery, bool], np.ndarray]


@dataclass(frozen=True)
class Task:
    items: pl.DataFrame
    radius_km: float | None
    past: pl.DataFrame  # Both are sorted by time and user, with `row` and `second` added.
    later: pl.DataFrame

    @classmethod
    def load(cls, folder: Path) -> Self:
        items = pl.read_parquet(folder / "items.parquet")
        radius_km = yaml.safe_load((folder / "spec.yaml").read_text())["items"].get("radius_km")
        row = pl.col("item_id").replace_strict(items["item_id"], np.arange(items.height))
        past, later = (
            pl.read_parquet(folder / f"{name}.parquet")
            .with_columns(row=row, second=pl.col("time").dt.epoch("s"))
            .sort("time", "user_id", maintain_order=True)
            for name in ("events", "future")
        )
        return cls(items, radius_km, past, later)

    @cached_property
    def validation(self) -> Self:
        """The same task inside the past events, for choosing settings."""
        later = pl.col("time") >= self.past["time"][int(self.past.height * (1 - VALIDATION_SHARE))]
        return replace(self, past=self.past.filter(~later), later=self.past.filter(later))

    def questions(self, count: int) -> Iterator[tuple[FeedQuery, np.ndarray]]:
        """Questions with their answers: the session's items in reach, of which there are some."""
        sessions = self._answerable
        picks = np.linspace(0, sessions.height - 1, min(count, sessions.height)).astype(int)
        for session in sessions[picks].iter_rows(named=True):
            place = {name: session[name] for name in self._place}
            km = self._km(np.arange(self.items.height), **place) if place else None
            reach = np.flatnonzero(km < self.radius_km) if place else np.arange(self.items.height)
            rows, seconds = self._events_of[session["user_id"]]
            earlier = seconds.searchsorted(session["second"])
            asked = session["position"], session["user_id"], session["second"], place
            question = FeedQuery(*asked, km, reach, rows[:earlier], seconds[:earlier])
            yield question, np.array(session["answers"])

    def measure(self, method: Method, count: int, only_new: bool = False) -> pl.DataFrame:
        """One row a question. The measures of new items are null where no answer is new."""
        outcomes = defaultdict(list)
        for question, answers in self.questions(count):
            feed = method(question, False)
            new = answers[~np.isin(answers, question.history)]
            outcomes["user"].append(question.user)
            outcomes["recall@10"].append(_recall(answers, feed[:10]))
            outcomes["recall@100"].append(_recall(answers, feed))
            outcomes["new@100"].append(_recall(new, feed))
            if only_new:
                outcomes["only new@100"].append(_recall(new, method(question, True)))
        return pl.DataFrame(outcomes)

    @property
    def _place(self) -> list[str]:
        return ["lat", "lon"] if self.radius_km else []

    @cached_property
    def _answerable(self) -> pl.DataFrame:
        events = self.later.with_row_index("position").with_columns(
            pl.col("position", *self._place).first().over("time", "user_id")
        )
        if self._place:
            km = self._km(*(events[name].to_numpy() for name in ("row", "lat", "lon")))
            events = events.filter(km < self.radius_km)
        sessions = events.group_by("position", "user_id", "second", *self._place)
        return sessions.agg(answers=pl.col("row").unique().sort()).sort("position")

    @cached_property
    def _events_of(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        users = pl.concat([self.past, self.later]).partition_by("user_id", as_dict=True)
        return {
            user: (events["row"].to_numpy(), events["second"].to_numpy())
            for (user,), events in users.items()
        }

    def _km(self, rows: np.ndarray, lat: np.ndarray, lon: np.ndarray) -> np.ndarray:
        item_lat, item_lon = (np.radians(self.items[name].to_numpy()[rows]) for name in self._place)
        lat, lon = np.radians(lat), np.radians(lon)
        across = np.cos(lat) * np.cos(item_lat) * np.sin((item_lon - lon) / 2) ** 2
        return 2 * EARTH_RADIUS_KM * np.arcsin(np.sqrt(np.sin((item_lat - lat) / 2) ** 2 + across))


def save_result(
    path: Path, outcomes: pl.DataFrame, cpu_seconds: float, settings: dict[str, Any]
) -> None:
    """Every question's outcome is kept, so that methods can be compared in pairs."""
    result = {"cpu_seconds": cpu_seconds, "settings": settings}
    path.write_text(json.dumps(result | {"outcomes": outcomes.to_dict(as_series=False)}))


def _recall(answers: np.ndarray, feed: np.ndarray) -> float | None:
    return float(np.isin(answers, feed).mean()) if len(answers) else None
