"""How far each event of a history is from the request: in age, time of day, place and more."""

import numpy as np

from twotower_core.arrays import Floats, Ints
from twotower_core.data.history import History
from twotower_core.data.request_batch import Requests
from twotower_core.geo.distance import EARTH_RADIUS_KM
from twotower_core.model.input_layout import InputLayout

EVENT_FEATURES = InputLayout(
    *("hours", "days", "months"),  # Its age.
    *("events", "many events"),  # How many have come since.
    *("time of day", "part of day"),
    *("spot", "district"),  # How far from here the user was.
    *("weekday", "weekend"),
    "previous item",  # Whether it followed another item than the one that the request follows.
    "kind",
)

_AGE = EVENT_FEATURES.span("hours", "months")
_EVENTS_SINCE = EVENT_FEATURES.span("events", "many events")
_TIME_OF_DAY = EVENT_FEATURES.span("time of day", "part of day")
_DISTANCE = EVENT_FEATURES.span("spot", "district")
_WEEKDAY, _WEEKEND, _PREVIOUS_ITEM, _KIND = (
    EVENT_FEATURES[name] for name in ("weekday", "weekend", "previous item", "kind")
)

# Up to `district` they are `log(1 + x / scale) / 2`, with x in days, events and degrees.
_DEGREES_A_KM = 1 / np.radians(EARTH_RADIUS_KM)
_SCALES = [1 / 24, 3, 60, 1, 30, 0.3 / 24, 3 / 24, 0.05 * _DEGREES_A_KM, 2 * _DEGREES_A_KM]
_PER_SCALE = 1 / np.array(_SCALES, np.float32)[:, None]
_MINUTES_IN_DAY = 24 * 60
_SATURDAY = 5


def event_features(
    requests: Requests, minute: Ints, history: History, position: Ints, days: Floats
) -> Floats:
    """`[EVENT_FEATURES, events]`, never negative. `position` and `days` are each event's age."""
    lengths = history.offsets[1:] - history.offsets[:-1]
    out = np.zeros((len(EVENT_FEATURES), len(days)), np.float32)
    out[_AGE], out[_EVENTS_SINCE], out[_TIME_OF_DAY] = days, position, np.abs(days - np.rint(days))
    logged = out[: _TIME_OF_DAY.stop]
    if not np.isnan(requests.lat).all():
        north = (history.lat - requests.lat.repeat(lengths)).astype(np.float32)
        east = (history.lon - requests.lon.repeat(lengths)).astype(np.float32)
        east -= 360 * np.rint(east / 360)
        east *= np.cos(np.radians(requests.lat, dtype=np.float32)).repeat(lengths)
        out[_DISTANCE] = np.fmax(np.sqrt(north * north + east * east), 0)
        logged = out[: _DISTANCE.stop]
    logged *= _PER_SCALE[: len(logged)]
    logged += 1
    np.log(logged, out=logged)
    logged *= 0.5

    today = (minute / _MINUTES_IN_DAY).astype(np.float32).repeat(lengths)
    then = today - days
    then -= 7 * np.floor(then / 7)
    out[_WEEKDAY] = np.floor(then) != np.floor(today)
    out[_WEEKEND] = (then >= _SATURDAY) != (today >= _SATURDAY)
    newest = history.item[history.offsets[:-1].repeat(lengths)]
    out[_PREVIOUS_ITEM] = 1
    out[_PREVIOUS_ITEM, :-1] = (history.item[1:] != newest[:-1]) | (position[1:] == 0)
    out[_KIND] = history.weight / (1 + history.weight)
    return out
