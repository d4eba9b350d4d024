"""A large market in cohorts of users, each drawn on its own and small enough to hold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import ceil
from typing import NamedTuple

import numpy as np
import polars as pl

from twotower.simulator.draws import numbered
from twotower.simulator.eaters import make_eaters
from twotower.simulator.visits import Scene, make_events, visits_for

COHORT_ROWS = 1_000_000  # About the most events, and the most users.


class Cohort(NamedTuple):
    """Some users' profiles, and all their events in order of time."""

    events: pl.DataFrame
    users: pl.DataFrame


@dataclass(frozen=True)
class CohortPlan:
    number: int
    events: int
    users: range
    all_users: int
    first_visit: int

    @property
    def user_ids(self) -> pl.Series:
        return numbered("u", self.all_users, self.users)


def plan_cohorts(events: int, users: int) -> list[CohortPlan]:
    """Even shares of the users, with events in proportion. A user is never split."""
    count = min(ceil(max(events, users) / COHORT_ROWS), users)
    plans, first_visit = [], 1
    for number in range(count):
        rows = range(users * number // count, users * (number + 1) // count)
        share = events * rows.stop // users - events * rows.start // users
        plans.append(CohortPlan(number, share, rows, users, first_visit))
        first_visit += visits_for(share)
    return plans


def joined(cohorts: Sequence[Callable[[], Cohort]]) -> Cohort:
    """All the cohorts, drawn and held as one."""
    if len(cohorts) == 1:
        return cohorts[0]()
    events, users = zip(*(cohort() for cohort in cohorts), strict=True)
    return Cohort(pl.concat(events).sort("created_at", maintain_order=True), pl.concat(users))


def make_cohort(seed: int, scene: Scene, plan: CohortPlan) -> Cohort:
    rng = np.random.default_rng([seed, plan.number])
    eaters = make_eaters(rng, plan.user_ids, scene.neighbourhoods)
    return Cohort(make_events(rng, plan.events, scene, eaters, plan.first_visit), eaters.table(rng))
