"""Each user's default request, from which their published vector is made."""

import numpy as np

from twotower_core.data.clock import DAY, MINUTE, local_minutes, zones_at
from twotower_core.data.market import Market
from twotower_core.data.requests import Requests
from twotower_core.data.shelves import NO_GROUP

_NOON = 12 * 60


def default_requests(market: Market) -> Requests:
    """Each user at their last known place, at the first local noon after the newest event."""
    log = market.log
    located = np.where(np.isnan(log.lat), -1, np.arange(len(log.lat)))
    last = np.maximum(np.maximum.reduceat(located, log.offsets[:-1]), log.offsets[:-1])
    lat, lon = log.lat[last], log.lon[last]
    end = np.full(len(last), market.end + -market.end % MINUTE)
    minute = local_minutes(end, *zones_at(lat, lon, market.spec.timezone))
    return Requests(
        time=end + (_NOON - minute) * MINUTE % DAY,
        lat=lat,
        lon=lon,
        max_km=np.full(len(last), np.inf),
        group=np.full(len(last), NO_GROUP),
        columns=market.profiles,
    )
