"""The supply side: where stores are, what they sell and when."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
import polars as pl
from numpy.random import Generator

from twotower.simulator import world
from twotower.simulator.draws import Choices, numbered
from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import DAY, MINUTES_IN_WEEK
from twotower_core.data.dataset import TIME
from twotower_core.geo.distance import EARTH_RADIUS_KM, to_points

DISHES = pl.Series([dish for each in world.CUISINES for dish in world.listed(each.dishes)])
DEMAND = np.array([cuisine.demand for cuisine in world.CUISINES])  # [cuisine, meal]

SHIFTS = pl.DataFrame(
    [
        (timetable, day, round((24 * day + opens) * 60), round((24 * day + closes) * 60))
        for timetable, shifts in enumerate(world.TIMETABLES)
        for days, opens, closes in shifts
        for day in days
    ],
    schema={"timetable": pl.Int64, "day": pl.Int32, "opens": pl.Int32, "closes": pl.Int32},
    orient="row",
).sort("timetable", "opens")

_STORES_PER_HIGH_STREET = 24
_DISHES_ON_A_MENU = 4
_NEW_SHARE = 0.1


@dataclass(frozen=True)
class Stores:
    city: Ints
    lat: Floats
    lon: Floats
    spacing_km: float  # The usual distance between high streets.
    radius_km: Floats
    cuisine: Ints
    menu: Ints  # [store, dish]: positions in `DISHES`.
    price: Ints
    appeal: Floats  # Hidden from the tables, but for a noisy rating.
    listed_from: Ints
    timetable: Ints
    shelves: Ints  # [store, 2]

    @cached_property
    def ids(self) -> pl.Series:
        return numbered("s", len(self.city))

    @cached_property
    def points(self) -> Floats:
        return to_points(self.lat, self.lon)

    def table(self, rng: Generator) -> pl.DataFrame:
        count = len(self.city)
        signs = pl.Series([sign for each in world.CUISINES for sign in world.listed(each.signs)])
        names = pl.Series(world.listed(world.NAMES))
        per_cuisine = len(signs) // len(world.CUISINES)
        # Counting through both lists, whose lengths share no factor, puts off repeating a name.
        rivals = pl.DataFrame({"city": self.city, "cuisine": self.cuisine})
        turn = rivals.select(pl.int_range(pl.len()).over("city", "cuisine")).to_series().to_numpy()
        sign = signs.gather(self.cuisine * per_cuisine + turn % per_cuisine)
        name = names.gather((turn + 7 * self.cuisine + 11 * self.city) % len(names))
        dishes = pl.concat_list(DISHES.gather(column) for column in self.menu.T)
        rating = 4.2 + 0.2 * np.log(self.appeal) + rng.normal(0, 0.2, count)
        return pl.select(
            store_id=self.ids,
            name=name + " " + sign,
            city=pl.Series([city.name for city in world.CITIES]).gather(self.city),
            lat=self.lat,
            lon=self.lon,
            radius_km=self.radius_km,
            is_active=rng.random(count) > 0.02,
            opened_at=pl.Series(self.listed_from).cast(TIME),
            cuisine=pl.Series([each.name for each in world.CUISINES]).gather(self.cuisine),
            price=self.price,
            rating=rating.clip(1, 5).round(1),
            dishes=dishes,
        ).with_columns(menu=pl.col("name") + ": " + pl.col("dishes").list.join(", "))


def make_stores(
    rng: Generator, count: int, cities: int, in_reach: int, start: int, end: int
) -> Stores:
    """Stores along high streets, in cities just so wide that `in_reach` deliver to an address."""
    city = np.arange(count) % cities
    radius_km = rng.choice([3.0, 4.0, 5.0, 6.0, 8.0], count, p=[0.15, 0.25, 0.3, 0.2, 0.1])
    streets = max(count // cities // _STORES_PER_HIGH_STREET, 6)
    spacing = np.sqrt(np.pi / streets)
    place = _along_streets(rng, city, streets, spacing)
    scale_km = _city_radius_km(rng, place, radius_km, in_reach * cities / count)
    centres = np.array([(each.lat, each.lon) for each in world.CITIES])[city]
    lat, lon = moved(centres[:, 0], centres[:, 1], place * scale_km)

    cuisine = Choices(DEMAND.sum(axis=1)).draw(rng, np.zeros(count, np.int64))
    per_cuisine = len(DISHES) // len(world.CUISINES)
    dishes = rng.random((count, per_cuisine)).argsort(axis=1)[:, :_DISHES_ON_A_MENU]
    is_new = rng.random(count) < _NEW_SHARE
    opened = np.where(
        is_new, rng.integers(start, end, count), start - rng.integers(1, 1000, count) * DAY
    )
    shelf, shelves = rng.integers(len(world.SHELVES), size=count), len(world.SHELVES)
    return Stores(
        city=city,
        lat=lat,
        lon=lon,
        spacing_km=spacing * scale_km,
        radius_km=radius_km,
        cuisine=cuisine,
        menu=cuisine[:, None] * per_cuisine + dishes,
        price=rng.choice([1, 2, 3, 4], count, p=[0.3, 0.4, 0.2, 0.1]),
        appeal=rng.lognormal(0, 0.8, count),
        listed_from=opened // DAY * DAY,
        timetable=Choices(np.array(world.TIMETABLE_SHARES)).draw(
            rng, DEMAND.argmax(axis=1)[cuisine]
        ),
        shelves=np.c_[shelf, (shelf + rng.integers(1, shelves, count)) % shelves],
    )


def moved(lat: Floats, lon: Floats, km: Floats) -> tuple[Floats, Floats]:
    """Places shifted by `[N, 2]` kilometres north and east, to the nearest metre or so."""
    north, east = np.degrees(km / EARTH_RADIUS_KM).T
    return (lat + north).round(5), (lon + east / np.cos(np.radians(lat))).round(5)


@cache
def open_minutes() -> Bools:
    """`[timetable, minute of the week]`."""
    is_open = np.zeros((len(world.TIMETABLES), MINUTES_IN_WEEK), bool)
    for timetable, _, opens, closes in SHIFTS.iter_rows():
        is_open[timetable, np.arange(opens, closes) % MINUTES_IN_WEEK] = True
    return is_open


def _along_streets(rng: Generator, city: Ints, streets: int, spacing: float) -> Floats:
    """`[N, 2]` places in a city of radius one."""
    total = streets * (city.max() + 1)
    middle = np.sqrt(rng.random(total)) * np.exp(2j * np.pi * rng.random(total))
    direction = np.exp(1j * np.pi * rng.random(total))
    street = city * streets + rng.integers(streets, size=len(city))
    along, across = rng.normal(0, spacing, (2, len(city)))
    place = middle[street] + direction[street] * (0.35 * along + 0.15j * across)
    return np.column_stack([place.real, place.imag])


def _city_radius_km(rng: Generator, place: Floats, radius_km: Floats, share: float) -> float:
    """The scale at which `share` of a city's stores deliver to a typical place in it."""
    store, address = rng.integers(len(place), size=(2, 200_000))
    apart = np.linalg.norm(place[store] - place[address], axis=1).clip(min=1e-3)
    return float(np.quantile(radius_km[store] / apart, 1 - min(share, 0.95)))
