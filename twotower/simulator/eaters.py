"""The demand side: where people live and work, what they like and when they eat."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
from numpy.random import Generator
from scipy.spatial import cKDTree

from twotower.simulator import world
from twotower.simulator.draws import Choices
from twotower.simulator.stores import DEMAND, Stores, moved
from twotower_core.arrays import Floats, Ints
from twotower_core.geo.distance import EARTH_RADIUS_KM, to_points

HOME, WORK = range(2)

_TASTES = 48
_VEGETARIAN = np.arange(_TASTES) % 6 == 0  # By taste.
_STORES_KNOWN = 12  # Of each cuisine, in one neighbourhood.
_PATIENCE_KM = 2.5


@dataclass(frozen=True)
class Neighbourhoods:
    """Where people live and work. Like the stores, they are dealt to the cities in turn."""

    cities: int
    lat: Floats
    lon: Floats
    # [neighbourhood, cuisine, store]: the stores that people there know, and how each draws them.
    known: Ints
    pull: Floats

    @cached_property
    def choices(self) -> Choices:
        return Choices(self.pull)


@dataclass(frozen=True)
class Eaters:
    ids: pl.Series
    city: Ints
    # [eater, HOME or WORK]
    neighbourhood: Ints
    lat: Floats
    lon: Floats

    activity: Floats
    loyalty: Floats  # The chance that a visit repeats an earlier order.
    meals: Floats  # [eater, meal]
    taste: Ints
    household: Ints

    @cached_property
    def points(self) -> Floats:
        return to_points(self.lat.ravel(), self.lon.ravel())

    def table(self, rng: Generator) -> pl.DataFrame:
        is_member = self.activity * rng.lognormal(0, 0.5, len(self.city)) > 1.5
        return pl.select(
            customer_id=self.ids,
            diet=pl.Series(["anything", "vegetarian"]).gather(_VEGETARIAN[self.taste].astype(int)),
            plan=pl.Series(["basic", "plus"]).gather(is_member.astype(int)),
            household=self.household,
        )


def make_neighbourhoods(rng: Generator, stores: Stores) -> Neighbourhoods:
    cities = int(stores.city.max()) + 1
    stores_in_city = len(stores.city) // cities
    per_city = max(stores_in_city // 24, 40)
    landmark = (rng.integers(stores_in_city, size=(per_city, 1)) * cities + range(cities)).ravel()
    walk_km = rng.normal(0, min(stores.spacing_km / 4, 1), (len(landmark), 2))
    lat, lon = moved(stores.lat[landmark], stores.lon[landmark], walk_km)
    return Neighbourhoods(cities, lat, lon, *_known_stores(stores, to_points(lat, lon)))


def make_eaters(rng: Generator, ids: pl.Series, places: Neighbourhoods) -> Eaters:
    count, cities = len(ids), places.cities
    city = rng.integers(cities, size=count)
    per_city = len(places.lat) // cities
    neighbourhood = rng.integers(per_city, size=(count, 2)) * cities + city[:, None]
    at = neighbourhood.ravel()
    lat, lon = moved(places.lat[at], places.lon[at], rng.normal(0, 0.25, (len(at), 2)))
    return Eaters(
        ids=ids,
        city=city,
        neighbourhood=neighbourhood,
        lat=lat.reshape(count, 2),
        lon=lon.reshape(count, 2),
        taste=rng.integers(_TASTES, size=count),
        activity=rng.lognormal(0, 0.9, count),
        loyalty=rng.beta(3, 4, count),
        meals=rng.dirichlet([4 * meal.share for meal in world.MEALS], count),
        household=rng.geometric(0.5, count).clip(max=6),
    )


def make_cravings(rng: Generator) -> Floats:
    """`[taste, meal, raining, cuisine]`: how much each cuisine is wanted."""
    meatless = np.array([cuisine.meatless for cuisine in world.CUISINES])
    warming = np.array([cuisine.warming for cuisine in world.CUISINES])
    liking = rng.lognormal(0, 1.5, (_TASTES, len(world.CUISINES)))
    liking *= np.where(_VEGETARIAN[:, None] & ~meatless, 0.1, 1)
    weather = np.array([np.ones(len(warming)), np.where(warming, 3, 1)])
    cravings: Floats = liking[:, None, None] * DEMAND.T[:, None] * weather
    return cravings


def _known_stores(stores: Stores, neighbourhoods: Floats) -> tuple[Ints, Floats]:
    shape = (len(neighbourhoods), len(world.CUISINES), _STORES_KNOWN)
    known, pull = np.zeros(shape, np.int32), np.zeros(shape)
    for cuisine in np.unique(stores.cuisine):
        rows = np.flatnonzero(stores.cuisine == cuisine)
        ranks = np.arange(1, min(len(rows), _STORES_KNOWN) + 1)
        chord, nearest = cKDTree(stores.points[rows]).query(neighbourhoods, ranks)
        km, store = chord * EARTH_RADIUS_KM, rows[nearest]
        appeal = stores.appeal[store] * (km < stores.radius_km[store])
        known[:, cuisine, : len(ranks)] = store
        pull[:, cuisine, : len(ranks)] = appeal * np.exp(-km / _PATIENCE_KM)
    return known, pull
