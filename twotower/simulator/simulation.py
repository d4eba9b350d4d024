"""A simulated delivery market of any size, for the demo, the tests and scale benchmarks.

Nothing in it was observed, so it says nothing about recall on a real market.
"""

import calendar
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import polars as pl
import yaml

from twotower.simulator import world
from twotower.simulator.cohorts import Cohort, joined, make_cohort, plan_cohorts
from twotower.simulator.eaters import make_cravings, make_eaters, make_neighbourhoods
from twotower.simulator.stores import SHIFTS, make_stores
from twotower.simulator.timeline import SLOT, make_timeline
from twotower.simulator.visits import Scene, make_events
from twotower_core.arrays import Ints
from twotower_core.data.clock import DAY, MINUTE, to_micros
from twotower_core.data.dataset import Dataset
from twotower_core.errors import InputError
from twotower_core.spec import Spec

Format = Literal["parquet", "csv"]


@dataclass(init=False)
class Simulation:
    """The tables as a company would export them.

    Users and their events come in cohorts. `write` draws one at a time, so its memory grows only
    with the catalogue; `events`, `users` and `dataset` hold them all.
    """

    cohorts: Sequence[Callable[[], Cohort]]
    items: pl.DataFrame
    shelves: pl.DataFrame | None
    timetable: Ints | None  # Each item's, among `world.TIMETABLES`.

    def __init__(
        self,
        cohorts: Sequence[Callable[[], Cohort]],
        items: pl.DataFrame,
        shelves: pl.DataFrame | None,
        timetable: Ints | None,
        **replaced: pl.DataFrame,
    ) -> None:
        """`replaced` lets `dataclasses.replace` take `events` and `users` too."""
        if replaced:
            everyone = joined(cohorts)._replace(**replaced)
            cohorts = [lambda: everyone]
        self.cohorts, self.items, self.shelves, self.timetable = cohorts, items, shelves, timetable

    @property
    def events(self) -> pl.DataFrame:
        return self._everyone.events

    @property
    def users(self) -> pl.DataFrame:
        return self._everyone.users

    @cached_property
    def _everyone(self) -> Cohort:
        return joined(self.cohorts)

    @cached_property
    def hours(self) -> pl.DataFrame | None:
        if self.timetable is None:
            return None
        shifts = SHIFTS.select(
            "timetable",
            pl.col("day").replace_strict(dict(enumerate(calendar.day_abbr))).alias("weekday"),
            (pl.col("opens", "closes").cast(pl.Int64) * MINUTE)
            .cast(pl.Datetime("us"))
            .dt.strftime("%H:%M"),
        ).with_columns(
            closes=pl.when(pl.col("closes") == pl.col("opens"))
            .then(pl.lit("24:00"))
            .otherwise("closes")
        )
        stores = self.items.select("store_id", timetable=self.timetable)
        return stores.join(shifts, on="timetable", maintain_order="left_right").drop("timetable")

    @cached_property
    def spec(self) -> Spec:
        """The spec that `write` saves beside Parquet files."""
        return Spec.model_validate(self._describe("parquet"))

    def dataset(self) -> Dataset:
        """What reading the written files gives."""
        spec = self.spec
        events = self.events.rename(
            {
                "customer_id": "user",
                "store_id": "item",
                "created_at": "time",
                "action": "kind",
                "visit_id": "session",
                "total": "value",
                "search_text": "query",
                "shelf": "group",
                **dict(zip(spec.events.features, spec.events.feature_columns, strict=True)),
            },
            strict=False,
        )
        items = self.items.rename(
            {"name": "label", "is_active": "available", "opened_at": "listed_from"}
            | {name.removeprefix("item."): name for name in spec.item_features}
        )
        if self.timetable is not None:
            weeks = SHIFTS.group_by("timetable", maintain_order=True)
            hours = weeks.agg(hours=pl.struct("opens", "closes"))["hours"]
            items = items.with_columns(hours.gather(self.timetable))
        if self.shelves is not None:
            groups = self.shelves.group_by("store_id").agg(groups=pl.col("shelf").sort())
            items = items.join(groups, on="store_id")
        users = self.users.rename({name.removeprefix("user."): name for name in spec.user_features})
        return Dataset.of(
            spec, events, items.rename({"store_id": "id"}), users.rename({"customer_id": "id"})
        )

    def write(self, folder: Path, format: Format = "parquet") -> Path:
        """Save the tables and their spec, and return the spec's path.

        With several cohorts, `events` and `users` are folders with a file for each.
        """
        for name in ("items", "hours", "shelves"):
            if (table := getattr(self, name)) is not None:
                _write_table(table, folder / f"{name}.{format}")
        if len(self.cohorts) == 1:
            for name, table in self.cohorts[0]()._asdict().items():
                _write_table(table, folder / f"{name}.{format}")
        else:
            self._write_parts(folder, format)
        spec = yaml.safe_dump(self._describe(format), sort_keys=False, default_flow_style=None)
        path = folder / "spec.yaml"
        path.write_text(f"# Simulated data: no store or person in it is real.\n{spec}", "utf-8")
        return path

    def _write_parts(self, folder: Path, format: Format) -> None:
        for name in Cohort._fields:
            for earlier in (folder / name).glob("part-*"):
                earlier.unlink()
        for number, cohort in enumerate(self.cohorts):
            for name, table in cohort()._asdict().items():
                if table.height:
                    _write_table(table, folder / name / f"part-{number:05}.{format}")

    def _describe(self, format: Format) -> dict[str, Any]:
        suffix = f".{format}" if len(self.cohorts) == 1 else ""
        events = {
            "path": f"events{suffix}",
            "user": "customer_id",
            "item": "store_id",
            "time": "created_at",
            "location": {"lat": "lat", "lon": "lon"},
            "session": "visit_id",
            "value": "total",
            "kind": {"column": "action", "weights": {"click": 0.2, "order": 1}},
            "query": "search_text",
            "features": {"platform": "category", "weather": "category"},
        }
        items = {
            "path": f"items.{format}",
            "id": "store_id",
            "label": "name",
            "location": {"lat": "lat", "lon": "lon"},
            "radius_km": "radius_km",
            "available": "is_active",
            "listed": {"from": "opened_at"},
            "features": {
                "cuisine": "category",
                "city": "category",
                "price": "number",
                "rating": "number",
                "dishes": "tags",
                "menu": "text",
            },
        }
        users = {
            "path": f"users{suffix}",
            "id": "customer_id",
            "features": {"diet": "category", "plan": "category", "household": "number"},
        }
        if self.timetable is not None:
            columns = {"item": "store_id", "day": "weekday", "opens": "opens", "closes": "closes"}
            items["hours"] = {"path": f"hours.{format}", **columns}
        if self.shelves is not None:
            events["group"] = "shelf"
            items["groups"] = {"path": f"shelves.{format}", "item": "store_id", "group": "shelf"}
        return {"name": "simulated-eats", "events": events, "items": items, "users": users}


def _write_table(table: pl.DataFrame, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        table.write_parquet(path)
    else:
        flat = table.with_columns(pl.col(pl.List(pl.String)).list.join("|"))
        flat.write_csv(path, datetime_format="%Y-%m-%dT%H:%M:%SZ")


def simulate(
    events: int = 20_000,
    users: int | None = None,
    items: int | None = None,
    cities: int = 3,
    days: int = 60,
    seed: int = 0,
    end: datetime | None = None,
    *,
    in_reach: int | None = None,
    hours: bool = True,
    shelves: bool = False,
) -> Simulation:
    """Simulate the `days` before `end` (now by default; given, the arguments fix the output).

    There is a user for every 20 events and an item for every 50 unless told otherwise. `in_reach`
    is about how many stores deliver to an address, open or not; by default half of a city's, and
    at most 300.
    """
    users = max(events // 20, 1) if users is None else users
    items = max(events // 50, 40 * cities) if items is None else items
    if not 1 <= cities <= min(len(world.CITIES), items):
        raise InputError(f"`cities` must be from 1 to {len(world.CITIES)}, and at most `items`.")
    if min(events, users, days) < 1:
        raise InputError("`events`, `users` and `days` must be at least 1.")
    in_reach = in_reach or min(items // cities // 2 + 1, 300)
    last = to_micros(end or datetime.now(UTC)) // SLOT * SLOT
    window = (last - days * DAY, last)

    rng = np.random.default_rng(seed)
    stores = make_stores(rng, items, cities, in_reach, *window)
    neighbourhoods = make_neighbourhoods(rng, stores)
    # The first cohort's draws lie between the scene's. Their order is what a seed means.
    first, *later = plan_cohorts(events, users)
    eaters = make_eaters(rng, first.user_ids, neighbourhoods)
    cravings, catalogue, profiles = make_cravings(rng), stores.table(rng), eaters.table(rng)
    timeline = make_timeline(rng, cities, *window)
    scene = Scene(stores, neighbourhoods, cravings, timeline, hours, shelves)
    cohort = Cohort(make_events(rng, first.events, scene, eaters, first.first_visit), profiles)

    shelf = pl.Series(world.SHELVES).gather(stores.shelves.ravel())
    return Simulation(
        cohorts=[lambda: cohort, *(partial(make_cohort, seed, scene, plan) for plan in later)],
        items=catalogue,
        shelves=catalogue.select(pl.col("store_id").gather(np.arange(items).repeat(2)), shelf=shelf)
        if shelves
        else None,
        timetable=stores.timetable if hours else None,
    )
