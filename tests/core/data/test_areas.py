import numpy as np
import polars as pl

from twotower_core.data.areas import NO_AREA, areas_at
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import ITEMS, conform
from twotower_core.geo.distance import to_points

MANHATTAN, NEWARK, PHILADELPHIA = (40.72, -74.0), (40.74, -74.17), (39.98, -75.16)
UNKNOWN = (np.nan, np.nan)


def areas(items, places):
    frame = pl.DataFrame(items, ["lat", "lon"], orient="row").fill_nan(None).with_row_index("id")
    catalogue = Catalogue.of(conform(frame, ITEMS, {}), "UTC")
    return areas_at(catalogue, to_points(*np.array(places).T)).to_list()


def test_suburbs_join_their_city_and_keep_its_name_as_the_catalogue_grows():
    new_york, philadelphia = "40.7N 74.0W America/New_York", "40.0N 75.2W America/New_York"
    items = [MANHATTAN] * 5 + [NEWARK, PHILADELPHIA]
    for catalogue in (items, items + [NEWARK] * 2 + [PHILADELPHIA] * 9 + [UNKNOWN]):
        found = areas(catalogue, [MANHATTAN, NEWARK, PHILADELPHIA, UNKNOWN])
        assert found == [new_york, new_york, philadelphia, NO_AREA]


def test_an_area_spans_the_date_line():
    west, east = (-16.8, 179.9), (-16.8, -179.9)
    assert areas([west, west, east], [west, east]) == ["16.8S 179.9E Pacific/Fiji"] * 2


def test_without_places_there_is_one_area():
    assert areas([UNKNOWN], [MANHATTAN]) == [NO_AREA]
