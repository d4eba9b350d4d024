"""Metropolitan areas, found from where the items are. No events or randomness go into them."""

import numpy as np
import polars as pl
from scipy.spatial import cKDTree

from twotower_core.arrays import Floats
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import zones_at
from twotower_core.geo.distance import EARTH_RADIUS_KM, to_points

NO_AREA = "no location"
_SQUARES_PER_DEGREE = 10
_CENTRES_APART_KM = 60


def areas_at(catalogue: Catalogue, points: Floats) -> pl.Series:
    """The area of each place, named after its centre, such as `40.7N 74.0W America/New_York`.

    A centre is a square of a tenth of a degree with more items than any other within 60 km, and a
    place belongs to the nearest centre.
    """
    area = np.full(len(points), -1)
    names = []
    if catalogue.located:
        lat, lon = _centres(catalogue.items)
        zones, zone = zones_at(lat, lon, catalogue.timezone)
        names = list(map(_name, lat, lon, np.array(zones)[zone], strict=True))
        known = ~np.isnan(points[:, 0])
        area[known] = cKDTree(to_points(lat, lon)).query(points[known])[1]
    return pl.Series("area", [*names, NO_AREA]).gather(area)


def _centres(items: pl.DataFrame) -> tuple[Floats, Floats]:
    squares = items.select((pl.col("lat", "lon") * _SQUARES_PER_DEGREE).round().cast(pl.Int32))
    squares = squares.drop_nulls().group_by("lat", "lon").len()
    fullest_first = squares.sort("len", "lat", "lon", descending=True)
    lat, lon = fullest_first.select("lat", "lon").to_numpy().T / _SQUARES_PER_DEGREE
    tree = cKDTree(to_points(lat, lon))
    pairs = tree.query_pairs(_CENTRES_APART_KM / EARTH_RADIUS_KM, output_type="ndarray")
    outdone = pairs[:, 1]
    return np.delete(lat, outdone), np.delete(lon, outdone)


def _name(lat: float, lon: float, zone: str) -> str:
    return f"{abs(lat):.1f}{'S' if lat < 0 else 'N'} {abs(lon):.1f}{'W' if lon < 0 else 'E'} {zone}"
