"""What eaters do: each visit is a few clicks and an order, all among the stores in reach."""

from dataclasses import dataclass

import numpy as np
import polars as pl
from numpy.random import Generator

from twotower.simulator import world
from twotower.simulator.draws import Choices
from twotower.simulator.eaters import HOME, WORK, Eaters, Neighbourhoods
from twotower.simulator.stores import DISHES, Stores, open_minutes
from twotower.simulator.timeline import SLOT, Timeline
from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import DAY, MINUTE, SECOND
from twotower_core.data.dataset import TIME
from twotower_core.geo.distance import arc_km

NOTHING = -1
_ATTEMPTS = 10
_CLICK_CHANCES = (0.5, 0.2)  # Of a first and of a second look at another store.
_NEWCOMER_SHARE = 0.2  # Of eaters, who join after the log begins.
_SEARCH_SHARE = 0.15
_SHELF_SHARE = 0.3


@dataclass(frozen=True)
class Scene:
    """What all eaters share."""

    stores: Stores
    neighbourhoods: Neighbourhoods
    cravings: Floats  # [taste, meal, raining, cuisine]
    timeline: Timeline
    hours: bool
    shelves: bool


@dataclass(frozen=True)
class Visits:
    """In order of eater, meal and time, so that a habit is a look back along the arrays."""

    scene: Scene
    eaters: Eaters
    eater: Ints
    meal: Ints
    time: Ints
    minute: Ints  # Of the local week.
    address: Ints  # A position in the eaters' flattened `[eater, HOME or WORK]`.
    raining: Ints

    def reaches(self, visit: Ints, store: Ints) -> Bools:
        stores = self.scene.stores
        here = self.eaters.points.take(self.address[visit], axis=0)
        there = stores.points.take(store, axis=0)
        reaches: Bools = arc_km(np.einsum("ij,ij->i", here, there)) < stores.radius_km[store] - 0.01
        reaches &= stores.listed_from[store] <= self.time[visit]
        if self.scene.hours:
            reaches &= open_minutes()[stores.timetable[store], self.minute[visit]]
        return reaches

    def browse(self, rng: Generator, visit: Ints, cuisine: Ints) -> Ints:
        """A store of the cuisine, the near and appealing more often; `NOTHING` if out of reach."""
        places = self.scene.neighbourhoods
        row = self.eaters.neighbourhood.take(self.address[visit]) * len(world.CUISINES) + cuisine
        choice = row * places.choices.width + places.choices.draw(rng, row)
        store = places.known.take(choice)
        found = (places.pull.take(choice) > 0) & self.reaches(visit, store)
        chosen: Ints = np.where(found, store, NOTHING)
        return chosen


def visits_for(events: int) -> int:
    """How many visits are drawn for so many events. Their ids are consecutive."""
    return events * 9 // 10 + 50


def make_events(
    rng: Generator, count: int, scene: Scene, eaters: Eaters, first_id: int
) -> pl.DataFrame:
    """At most `count` events in order of time; fewer only where hardly any store is in reach."""
    stores, shelves = scene.stores, scene.shelves
    visits = _visits(rng, visits_for(count), scene, eaters)
    ordered = _habits(rng, visits, _discoveries(rng, visits))
    start, end = scene.timeline.start, scene.timeline.end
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
    second = (time - start) // SECOND
    moment = pl.Series(second * len(eaters.city) + visits.eater[visit])
    distinct = np.flatnonzero(moment.is_first_distinct())
    # Dropping rows at random leaves some visits with clicks and no order, as in life.
    rows_kept = rng.permutation(distinct)[:count]
    rows_kept = rows_kept[_stable_order(second[rows_kept])]
    visit, store, time = visit[rows_kept], store[rows_kept], time[rows_kept]
    is_order = steps[rows_kept] == len(_CLICK_CHANCES)

    eater, address = visits.eater[visit], visits.address[visit]
    basket = (6 + 5 * stores.price[store]) * np.sqrt(eaters.household[eater])
    total = (basket * rng.lognormal(0, 0.25, len(visit))).round(2)
    events = pl.DataFrame(
        {
            "visit_id": rng.permutation(size)[visit] + first_id,
            "customer_id": eaters.ids.gather(eater),
            "store_id": stores.ids.gather(store),
            "created_at": pl.Series(time).cast(TIME),
            "action": _words(["click", "order"], is_order.astype(int)),
            "lat": eaters.lat.take(address),
            "lon": eaters.lon.take(address),
            "total": pl.Series(np.where(is_order, total, np.nan), nan_to_null=True),
            "search_text": _words(DISHES.to_list(), dish[visit]),
            "platform": _words(["ios", "android", "web"], phone[visit]),
            "weather": _words(["dry", "rain"], visits.raining[visit]),
        }
    )
    if shelves:
        return events.with_columns(shelf=_words(list(world.SHELVES), shelf[visit]))
    return events


def _visits(rng: Generator, count: int, scene: Scene, eaters: Eaters) -> Visits:
    timeline = scene.timeline
    visits_each = rng.multinomial(count, eaters.activity / eaters.activity.sum())
    eater = np.repeat(np.arange(len(visits_each)), visits_each)
    meal, city = Choices(eaters.meals).draw(rng, eater), eaters.city[eater]
    slot = timeline.traffic.draw(rng, city * len(world.MEALS) + meal)
    order = _stable_order((eater * len(world.MEALS) + meal) * timeline.traffic.width + slot)
    meal, slot = meal[order], slot[order]

    minute = timeline.minutes[city, slot]
    at_work = (meal == world.LUNCH) & (minute < 5 * 24 * 60) & (rng.random(count) < 0.7)
    return Visits(
        scene,
        eaters,
        eater=eater,
        meal=meal,
        time=timeline.start + slot * SLOT + rng.integers(27 * 60, size=count) * SECOND,
        minute=minute,
        address=2 * eater + np.where(at_work, WORK, HOME),
        raining=timeline.rain[city, slot * SLOT // DAY].astype(np.int8),
    )


def _discoveries(rng: Generator, visits: Visits) -> Ints:
    """The store that each visit would find by browsing, trying other cuisines if need be."""
    cravings = visits.scene.cravings
    taste = visits.eaters.taste[visits.eater]
    mood = np.ravel_multi_index((taste, visits.meal, visits.raining), cravings.shape[:3])
    found = np.full(len(mood), NOTHING)
    for _ in range(_ATTEMPTS):
        hungry = np.flatnonzero(found == NOTHING)
        cuisine = Choices(cravings).draw(rng, mood[hungry])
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


def _stable_order(keys: Ints) -> Ints:
    """A stable `argsort` of small keys, many times faster: it sorts them with their positions."""
    bits = len(keys).bit_length()
    order: Ints = np.sort(keys << bits | np.arange(len(keys))) & ((1 << bits) - 1)
    return order


def _words(words: list[str], positions: Ints) -> pl.Series:
    """The words at some positions, and null for `NOTHING`."""
    return pl.Series([*words, None]).gather(positions)
