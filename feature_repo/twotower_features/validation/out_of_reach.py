"""The share of events whose item was out of reach. It is steady in a sound log, though not zero."""

import json
from dataclasses import replace
from typing import Self

import polars as pl
from pydantic import BaseModel

from twotower_core.data.dataset import Dataset
from twotower_core.spec import Spec
from twotower_features.ingest.plausibility import share_out_of_reach
from twotower_features.validation.measures import Measure, faded

_TRIPS = 2000
_USUAL = 0.35  # What a log with no accepted export is compared with.


class Reach(BaseModel):
    rule: str  # The settings that decide what is in reach. Shares compare under one rule only.
    missed: float
    users: int  # Those whom it was measured on.

    @classmethod
    def of(cls, spec: Spec, dataset: Dataset, sampled_events: pl.DataFrame) -> Self:
        events, items = sampled_events.head(_TRIPS), spec.items
        rule: list[object] = [spec.timezone, bool(spec.events.location), spec.events.group]
        if items:
            limits = items.location, items.listed, items.hours, items.groups
            rule += [items.radius_km, *map(bool, limits)]
        missed = share_out_of_reach(spec, replace(dataset, events=events))
        return cls(rule=json.dumps(rule), missed=missed, users=events["user"].n_unique())

    def against(self, before: Self | None, table: str, rise: float) -> list[Measure]:
        """The share may `rise` by so much, or by three standard errors if users are few."""
        if before and before.rule != self.rule:
            return []
        users = max(min(self.users, (before or self).users), 1)
        most = (before.missed if before else _USUAL) + max(rise, 1.5 / users**0.5)
        usual = f"{before.missed:.0%} were" if before else f"at most {min(most, 1):.0%} may be"
        detail = f"{self.missed:.0%} are out of reach, and {usual}"
        if self.missed > most:
            detail += ". Are item ids permuted, or places, radii, hours or shelves wrong?"
        return [Measure(table, "the items chosen were in reach", self.missed, detail, most=most)]

    def after(self, before: Self | None, days: int) -> Self:
        """This share, less what remains of a rise that was tolerated."""
        if before is None or before.rule != self.rule:
            return self
        reached = faded(1 - self.missed, self.missed - before.missed, days)
        return self.model_copy(update={"missed": 1 - reached})
