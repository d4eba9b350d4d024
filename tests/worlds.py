"""Small random catalogues, and the rules of reach stated one item and one request at a time."""

import math
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import polars as pl
from hypothesis import assume
from hypothesis import strategies as st

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import to_micros
from twotower_core.data.dataset import ITEMS
from twotower_core.data.request_batch import Requests

WEEK = 7 * 24 * 60
TOWNS = {
    "America/New_York": (40.75, -73.95),
    "Australia/Adelaide": (-34.93, 138.65),  # Half an hour off, with daylight saving.
    "Pacific/Fiji": (-16.83, 180.0),  # On the date line.
}
CLOCK_CHANGES = [datetime(2024, 3, 10, 7, tzinfo=UTC), datetime(2024, 4, 6, 16, 30, tzinfo=UTC)]


@dataclass(frozen=True)
class Item:
    id: str
    lat: float
    lon: float
    radius_km: float | None = None
    available: bool = True
    listed_from: datetime | None = None
    listed_until: datetime | None = None
    hours: list[tuple[int, int]] | None = None
    groups: tuple[str, ...] = ()
    zone: str = "UTC"


@dataclass(frozen=True)
class Ask:
    time: datetime
    lat: float
    lon: float
    max_km: float | None = None
    group: str | None = None


def km_between(a, b):
    lat, other_lat, lon, other_lon = map(math.radians, (a.lat, b.lat, a.lon, b.lon))
    across = math.cos(lat) * math.cos(other_lat) * math.sin((lon - other_lon) / 2) ** 2
    return 2 * 6371.0088 * math.asin(math.sqrt(math.sin((lat - other_lat) / 2) ** 2 + across))


def is_open(item, time):
    local = time.astimezone(ZoneInfo(item.zone))
    minute = local.weekday() * 1440 + local.hour * 60 + local.minute
    return item.hours is None or any(
        opens <= minute < closes or opens <= minute + WEEK < closes for opens, closes in item.hours
    )


def allowed(items, ask):
    """The ids in reach, leaving today's availability aside."""
    return {
        item.id
        for item in items
        if km_between(item, ask) < min(item.radius_km or math.inf, ask.max_km or math.inf)
        and (item.listed_from is None or item.listed_from <= ask.time)
        and (item.listed_until is None or ask.time < item.listed_until)
        and is_open(item, ask.time)
        and (ask.group is None or ask.group in item.groups)
    }


def items_frame(items):
    def row(item):
        shifts = item.hours and [{"opens": opens, "closes": closes} for opens, closes in item.hours]
        return asdict(item) | {"hours": shifts, "groups": list(item.groups)}

    return pl.from_dicts([row(item) for item in items], schema=ITEMS)


def catalogue_of(items):
    return Catalogue.of(items_frame(items), "UTC")


def as_requests(asks, catalogue):
    return Requests(
        time=np.array([to_micros(ask.time) for ask in asks]),
        lat=np.array([ask.lat for ask in asks], float),
        lon=np.array([ask.lon for ask in asks], float),
        max_km=np.array([ask.max_km or np.inf for ask in asks]),
        group=catalogue.shelves.codes(pl.Series([ask.group for ask in asks], dtype=pl.String)),
        columns={},
    )


@st.composite
def worlds(draw):
    """Items and requests around a few towns, at times near a change of the clocks."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    zones = draw(st.lists(st.sampled_from(list(TOWNS)), min_size=1, unique=True))
    change = draw(st.sampled_from(CLOCK_CHANGES))

    def place(zone):
        lat, lon = TOWNS[zone] + rng.uniform(-0.03, 0.03, 2)
        return float(lat), float((lon + 180) % 360 - 180)

    def time():
        return change + timedelta(minutes=30 * int(rng.integers(-6, 7) * rng.choice([1, 17])))

    def maybe(value, share=0.5):
        return value if rng.random() < share else None

    def item(number, zone):
        opening = 30 * rng.integers(0, WEEK // 30, rng.integers(0, 12))
        return Item(
            f"item {number}",
            *place(zone),
            radius_km=maybe(float(rng.uniform(1, 8)), 0.9),
            available=bool(rng.random() < 0.9),
            listed_from=maybe(time(), 0.2),
            listed_until=maybe(time(), 0.2),
            hours=maybe([(int(at), int(at + 30 * rng.integers(1, 49))) for at in opening]),
            groups=tuple(name for name in "ab" if number == 0 or rng.random() < 0.6),
            zone=zone,
        )

    items = [item(number, str(rng.choice(zones))) for number in range(draw(st.integers(1, 60)))]
    asks = [
        Ask(
            time(),
            *place(rng.choice(zones)),
            max_km=maybe(float(rng.uniform(1, 8)), 0.3),
            group=maybe(str(rng.choice(["a", "b"]))),
        )
        for _ in range(draw(st.integers(1, 6)))
    ]
    limits = ((km_between(a, b), (a.radius_km, b.max_km)) for a in items for b in asks)
    assume(all(abs(km - limit) > 1e-4 for km, both in limits for limit in both if limit))
    return items, asks
