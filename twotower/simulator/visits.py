"""What eaters do: each visit is a few clicks and an order, all among the stores in reach."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.random import Generator

from twotower.simulator import world
from twotower.simulator.draws import draw, numbered
from twotower.simulator.eaters import HOME, WORK, Eaters
from twotower.simulator.stores import DISHES, Stores, open_minutes
from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import DAY, MINUTE, SECOND, minute_of_week
from twotower_core.data.dataset import TIME
from twotower_core.geo.distance import arc_km, to_points

# Stores open and close on the half hour and a visit stays inside one, so reach holds throughout.
SLOT = 30 * MINUTE

NOTHING = -1
_ATTEMPTS = 10
_CLICK_CHANCES = (0.5, 0.2)  # Of a first and of a second look at another store.
_NEWCOMER_SHARE = 0.2  # Of eaters, who join after the log begins.
_SEARCH_SHARE = 0.15
_SHELF_SHARE = 0.3


@dataclass(frozen=True)
class Visits:
    """In order of eater, meal and time, so that a habit is a look back along the arrays."""

    stores: Stores
    eaters: Eaters
    hours: bool
    eater: Ints
    meal: Ints
    time: Ints
    minute: Ints  # Of the local week.
    place: Ints  # `HOME` or `WORK`.
    raining: Ints

    def reaches(self, visit: Ints, store: Ints) -> Bools:
        stores, address = self.stores, (self.eater[visit], self.place[visit])
        here = to_points(self.eaters.lat[address], self.eaters.lon[address])
        there = to_points(stores.lat[store], stores.lon[store])
        reaches: Bools = arc_km(np.einsum("ij,ij->i", here, there)) < stores.radius_km[store] - 0.01
        reaches &= stores.listed_from[store] <= self.time[visit]
        if self.hours:
            reaches &= open_minutes()[stores.timetable[store], self.minute[visit]]
        return reaches

    def browse(self, rng: Generator, visit: Ints, cuisine: Ints) -> Ints:
        """A store of the cuisine, the near and appealing more often; `NOTHING` if out of reach."""
        known, pull = self.eaters.known, self.eaters.pull
        neighbourhood = self.eaters.neighbourhood[self.eater[visit], self.place[visit]]
        choice = draw(rng, pull.reshape(-1, pull.shape[2]), neighbourhood * pull.shape[1] + cuisine)
        store = known[neighbourhood, cuisine, choice]
        found = (pull[neighbourhood, cuisine, choice] > 0) & self.reaches(visit, store)
        return np.where(found, store, NOTHING)


def make_events(
    rng: Generator,
    count: int,
    stores: Stores,
    eaters: Eaters,
    window: tuple[int, int],
    *,
    hours: bool,
    shelves: bool,
) -> pl.DataFrame:
    """At most `count` events in order of time; fewer only where hardly any store is in reach."""
    visits = _visits(rng, count * 9 // 10 + 50, stores, eaters, window, hours)
    ordered = _habits(rng, visits, _discoveries(rng, visits))
    start, end = window
    joined = end - rng.random(len(eaters.city)) * (end - start) / _NEWCOMER_SHARE
    served = np.flatnonzero((ordered != NOTHING) & (visits.time >= joined[visits.eater]))

    size = len(ordered)
    searched = rng.random(size) < _SEARCH_SHARE
    dish = np.where(searched, stores.menu[ordered, rng.integers(2, size=size)], NOTHING)
    shelved = ~searched & (rng.random(size) < _SHELF_SHARE) & shelves
    shelf = np.where(shelved, stores.shelves[ordered, rng.integers(2, size=size)], NOTHING)
    phone = rng.integers(3, size=len(eaters.city))[visits.eater]

    parts = [(served, ordered[served], np.full(len(served), len(_CLICK_CHANCES)))]
    for step, chance in enumerate(_CLICK_CHANCES):
        visit = served[rng.random(len(served)) < chance]
        store = visits.browse(rng, visit, stores.cuisine[ordered[visit]])
        shown = ~shelved[visit] | (stores.shelves[store] == shelf[visit, None]).any(axis=1)
        kept = (store != NOTHING) & shown
        parts.append((visit[kept], store[kept], np.full(kept.sum(), step)))
    visit, store, steps = map(np.concatenate, zip(*parts, strict=True))

    time = visits.time[visit] + steps * MINUTE
    rows = pl.DataFrame({"visit": visit, "eater": visits.eater[visit], "time": time})
    distinct = np.flatnonzero(rows.select(pl.struct("eater", "time").is_first_distinct()))
    # Dropping rows at random leaves some visits with clicks and no order, as in life.
    rows_kept = rng.permutation(distinct)[:count]
    rows_kept = rows_kept[time[rows_kept].argsort(kind="stable")]
    visit, store, time = visit[rows_kept], store[rows_kept], time[rows_kept]
    is_order = steps[rows_kept] == len(_CLICK_CHANCES)

    eater, place = visits.eater[visit], visits.place[visit]
    basket = (6 + 5 * stores.price[store]) * np.sqrt(eaters.household[eater])
    total = (basket * rng.lognormal(0, 0.25, len(visit))).round(2)
    events = pl.DataFrame(
        {
            "visit_id": rng.permutation(size)[visit] + 1,
            "customer_id": numbered("u", len(eaters.city)).gather(eater),
            "store_id": numbered("s", len(stores.city)).gather(store),
            "created_at": pl.Series(time).cast(TIME),
            "action": _words(["click", "order"], is_order.astype(int)),
            "lat": eaters.lat[eater, place],
            "lon": eaters.lon[eater, place],
            "total": pl.Series(np.where(is_order, total, np.nan), nan_to_null=True),
            "search_text": _words(DISHES.to_list(), dish[visit]),
            "platform": _words(["ios", "android", "web"], phone[visit]),
            "weather": _words(["dry", "rain"], visits.raining[visit]),
        }
    )
    if shelves:
        return events.with_columns(shelf=_words(list(world.SHELVES), shelf[visit]))
    return events


def _visits(
    rng: Generator, count: int, stores: Stores, eaters: Eaters, window: tuple[int, int], hours: bool
) -> Visits:
    slots = np.arange(*window, SLOT)
    cities = world.CITIES[: stores.city.max() + 1]
    minutes = np.array([minute_of_week(slots, city.timezone) for city in cities])
    traffic = _traffic(minutes)
    rain = rng.random((len(cities), len(slots) * SLOT // DAY + 1)) < 0.25

    visits_each = rng.multinomial(count, eaters.activity / eaters.activity.sum())
    eater = np.repeat(np.arange(len(visits_each)), visits_each)
    meal, city = draw(rng, eaters.meals, eater), eaters.city[eater]
    slot = draw(rng, traffic.reshape(-1, len(slots)), city * len(world.MEALS) + meal)
    order = ((eater * len(world.MEALS) + meal) * len(slots) + slot).argsort(kind="stable")
    meal, slot = meal[order], slot[order]

    minute = minutes[city, slot]
    at_work = (meal == world.LUNCH) & (minute < 5 * 24 * 60) & (rng.random(count) < 0.7)
    return Visits(
        stores,
        eaters,
        hours,
        eater=eater,
        meal=meal,
        time=slots[slot] + rng.integers(27 * 60, size=count) * SECOND,
        minute=minute,
        place=np.where(at_work, WORK, HOME),
        raining=rain[city, slot * SLOT // DAY].astype(np.int8),
    )


def _traffic(minutes: Ints) -> Floats:
    """`[city, meal, slot]`: a bell around each mealtime, higher from Friday on."""
    peak, spread = np.array([(meal.hour, meal.spread) for meal in world.MEALS]).T[..., None]
    hours_off = (minutes[:, None] / 60 + 0.25 - peak + 12) % 24 - 12
    weekend = np.where(minutes[:, None] >= 4 * 24 * 60, 1.3, 1)
    traffic: Floats = np.exp(-0.5 * (hours_off / spread) ** 2) * weekend
    return traffic


def _discoveries(rng: Generator, visits: Visits) -> Ints:
    """The store that each visit would find by browsing, trying other cuisines if need be."""
    cravings = visits.eaters.cravings
    taste = visits.eaters.taste[visits.eater]
    mood = np.ravel_multi_index((taste, visits.meal, visits.raining), cravings.shape[:3])
    found = np.full(len(mood), NOTHING)
    for _ in range(_ATTEMPTS):
        hungry = np.flatnonzero(found == NOTHING)
        cuisine = draw(rng, cravings.reshape(-1, cravings.shape[3]), mood[hungry])
        found[hungry] = visits.browse(rng, hungry, cuisine)
    return found


def _habits(rng: Generator, visits: Visits, found: Ints) -> Ints:
    """Loyal visits repeat one of the eater's recent orders for that meal, if it is in reach."""
    visit = np.arange(len(found))
    earlier = (visit - rng.geometric(0.4, len(visit))).clip(min=0)
    repeats = rng.random(len(visit)) < visits.eaters.loyalty[visits.eater]
    repeats &= (visits.eater[earlier] == visits.eater) & (visits.meal[earlier] == visits.meal)
    origin = np.where(repeats, earlier, visit)
    while (origin[origin] != origin).any():
        origin = origin[origin]
    loyal = np.flatnonzero(repeats & (found[origin] != NOTHING))
    loyal = loyal[visits.reaches(loyal, found[origin[loyal]])]
    ordered = found.copy()
    ordered[loyal] = found[origin[loyal]]
    return ordered


def _words(words: list[str], positions: Ints) -> pl.Series:
    """The words at some positions, and null for `NOTHING`."""
    return pl.Series([*words, None]).gather(positions)
