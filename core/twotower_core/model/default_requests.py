"""Each user's default request, from which their published vector is made."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from twotower_core.data.clock import DAY, MINUTE, local_minutes, zones_at
from twotower_core.data.history import History
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP

_NOON = 12 * 60


def default_requests(
    history: History, profiles: Mapping[str, pl.Series], end: int, timezone: str
) -> Requests:
    """Each history's user at their last known place, at the first local noon from `end` on."""
    lat, lon = history.last_places()
    time = np.full(len(lat), end + -end % MINUTE)
    minute = local_minutes(time, *zones_at(lat, lon, timezone))
    return Requests(
        time=time + (_NOON - minute) * MINUTE % DAY,
        lat=lat,
        lon=lon,
        max_km=np.full(len(lat), np.inf),
        group=np.full(len(lat), NO_GROUP),
        columns=profiles,
    )
