"""The reach rule against a plain statement of it."""

from datetime import UTC, datetime

import numpy as np
import polars as pl
import pytest
from hypothesis import given

from tests.worlds import Ask, Item, allowed, as_requests, catalogue_of, worlds
from twotower_core.geo.cells import spatial_order
from twotower_core.geo.distance import to_points
from twotower_core.reach import candidates, reach

NOON = datetime(2024, 6, 3, 12, tzinfo=UTC)  # A Monday.


def offered(items, ask, available=False):
    catalogue = catalogue_of(items)
    requests = as_requests([ask], catalogue)
    rows = candidates(catalogue, requests)
    mask = reach(catalogue, requests, rows, catalogue.available if available else None).mask
    return set(catalogue.ids.gather(rows[mask[0]]))


@given(worlds())
def test_reach_is_what_the_rules_say(world):
    items, asks = world
    for ask in asks:
        assert offered(items, ask) == allowed(items, ask)


@given(worlds())
def test_a_batch_is_its_requests_one_by_one(world):
    items, asks = world
    catalogue = catalogue_of(items)
    mask = reach(catalogue, as_requests(asks, catalogue), np.arange(len(items))).mask
    for ask, row in zip(asks, mask, strict=True):
        assert set(catalogue.ids.filter(pl.Series(row))) == allowed(items, ask)


def test_distance_is_haversine():
    catalogue = catalogue_of([Item("paris", 48.8566, 2.3522)])
    london = as_requests([Ask(NOON, 51.5074, -0.1278)], catalogue)
    assert reach(catalogue, london, np.arange(1)).km[0, 0] == pytest.approx(343.56, abs=0.01)


def test_reach_crosses_the_date_line():
    items = [Item("east", -16.8, 179.99, 5), Item("far", -16.8, 179.5, 5)]
    assert offered(items, Ask(NOON, -16.8, -179.99)) == {"east"}


def test_the_shorter_of_radius_and_max_km_counts():
    items = [Item("3 km away", 0.027, 10, radius_km=5), Item("next door", 0, 10, radius_km=5)]
    assert offered(items, Ask(NOON, 0, 10, max_km=2)) == {"next door"}
    assert offered(items, Ask(NOON, 0.06, 10, max_km=50)) == {"3 km away"}


def test_hours_follow_local_clocks_through_daylight_saving():
    diner = [Item("diner", 40.7, -74.0, hours=[(8 * 60, 9 * 60)])]
    assert offered(diner, Ask(datetime(2024, 6, 3, 12, 30, tzinfo=UTC), 40.7, -74.0))
    assert not offered(diner, Ask(datetime(2024, 1, 8, 12, 30, tzinfo=UTC), 40.7, -74.0))


def test_a_sunday_night_shift_runs_into_monday():
    bar = [Item("bar", 64.1, -21.9, hours=[(6 * 1440 + 22 * 60, 7 * 1440 + 2 * 60)])]
    assert offered(bar, Ask(NOON.replace(hour=1, minute=59), 64.1, -21.9))
    assert not offered(bar, Ask(NOON.replace(hour=2), 64.1, -21.9))


def test_todays_availability_never_masks_the_past():
    gone = [Item("gone", 1, 1, available=False)]
    assert offered(gone, Ask(NOON, 1, 1)) == {"gone"}
    assert offered(gone, Ask(NOON, 1, 1), available=True) == set()


def test_cells_lose_nothing_in_a_large_catalogue():
    rng = np.random.default_rng(0)
    lat, lon = rng.normal(0, 0.3, 5000), (rng.normal(0, 0.3, 5000) + 360) % 360 - 180
    radii = rng.choice([1, 3, 20], 5000, p=[0.6, 0.39, 0.01])
    items = [Item(str(n), *place) for n, place in enumerate(zip(lat, lon, radii, strict=True))]
    catalogue = catalogue_of(items)
    for n in range(50):
        requests = as_requests([Ask(NOON, lat[n], lon[n])], catalogue)
        everything = np.flatnonzero(reach(catalogue, requests, np.arange(5000)).mask)
        near = candidates(catalogue, requests)
        assert np.isin(everything, near).all()
        assert len(near) < 4000


def test_spatial_order_puts_unknown_places_last():
    points = to_points(np.array([np.nan, 50, -30, 50.01]), np.array([np.nan, 8, 150, 8]))
    order, offsets = spatial_order(points, per_cell=2)
    assert sorted(sorted(cell.tolist()) for cell in np.split(order, offsets[1:-1])) == [
        [0],
        [1, 3],
        [2],
    ]
    assert order[-1] == 0
