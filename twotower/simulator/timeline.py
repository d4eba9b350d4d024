"""The simulated days in each city: the local time, how busy it is, and the weather."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from twotower.simulator import world
from twotower.simulator.draws import Choices
from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.clock import DAY, MINUTE, minute_of_week

# Stores open and close on the half hour and a visit stays inside one, so reach holds throughout.
SLOT = 30 * MINUTE


@dataclass(frozen=True)
class Timeline:
    start: int
    end: int
    minutes: Ints  # [city, slot]: of the local week.
    traffic: Choices  # [city, meal, slot]
    rain: Bools  # [city, day]


def make_timeline(rng: Generator, cities: int, start: int, end: int) -> Timeline:
    slots = np.arange(start, end, SLOT)
    minutes = np.array([minute_of_week(slots, city.timezone) for city in world.CITIES[:cities]])
    rain = rng.random((cities, (end - start) // DAY + 1)) < 0.25
    return Timeline(start, end, minutes, Choices(_traffic(minutes)), rain)


def _traffic(minutes: Ints) -> Floats:
    """`[city, meal, slot]`: a bell around each mealtime, higher from Friday on."""
    peak, spread = np.array([(meal.hour, meal.spread) for meal in world.MEALS]).T[..., None]
    hours_off = (minutes[:, None] / 60 + 0.25 - peak + 12) % 24 - 12
    weekend = np.where(minutes[:, None] >= 4 * 24 * 60, 1.3, 1)
    traffic: Floats = np.exp(-0.5 * (hours_off / spread) ** 2) * weekend
    return traffic
