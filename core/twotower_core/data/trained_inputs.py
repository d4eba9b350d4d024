"""Which inputs a model learned from. Its weights for the others are arbitrary, so it hides them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

import numpy as np
import polars as pl
from pydantic import BaseModel

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import DAY, start_of_day
from twotower_core.data.history import History
from twotower_core.data.request_batch import Requests

_LEAST_SHARE = 0.02  # Of the sessions or items. From fewer, a place or an hour is not learned.


class TrainedInputs(BaseModel, frozen=True):
    columns: tuple[str, ...]  # The features, ids and search text that had values.
    request_places: bool
    item_places: bool
    dates_in: str | None  # Set if the log has dates and no hours: the zone of its midnights.

    @classmethod
    def of(cls, catalogue: Catalogue, requests: Requests, columns: Mapping[str, pl.Series]) -> Self:
        """What some training requests, their catalogue and the columns of both hold."""
        dated = (
            zone
            for zone in (catalogue.timezone, "UTC")
            if (start_of_day(requests.time, zone) != requests.time).mean() < _LEAST_SHARE
        )
        return cls(
            columns=tuple(sorted(name for name, column in columns.items() if column.count())),
            request_places=bool((~np.isnan(requests.lat)).mean() >= _LEAST_SHARE),
            item_places=catalogue.items["lat"].count() >= _LEAST_SHARE * len(catalogue),
            dates_in=next(dated, None),
        )

    @property
    def distances(self) -> bool:
        return self.request_places and self.item_places

    def known(self, columns: Mapping[str, pl.Series]) -> dict[str, pl.Series]:
        """Those of some columns that training saw."""
        return {name: columns[name] for name in self.columns if name in columns}

    def catalogue(self, catalogue: Catalogue) -> Catalogue:
        """The catalogue as the towers may see it."""
        return catalogue if self.item_places else replace(catalogue, located=False)

    def requests(self, requests: Requests) -> Requests:
        """The requests as the towers may see them. Reach still goes by the real ones."""
        if not self.request_places:
            nowhere = np.full(len(requests), np.nan)
            requests = replace(requests, lat=nowhere, lon=nowhere)
        if self.dates_in:
            requests = replace(requests, time=start_of_day(requests.time, self.dates_in))
        return requests

    def history(self, history: History, requests: Requests) -> History:
        """The history as the towers may see it. In a log of dates, none is under a day old."""
        if not self.dates_in:
            return history
        today = start_of_day(requests.time, self.dates_in).repeat(np.diff(history.offsets))
        return replace(
            history, time=start_of_day(np.minimum(history.time, today - DAY // 2), self.dates_in)
        )
