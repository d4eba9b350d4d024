"""Places as points on the unit sphere, where the date line and the poles are nothing special."""

import numpy as np

from twotower_core.arrays import Floats

EARTH_RADIUS_KM = 6371.0088


def to_points(lat: Floats, lon: Floats) -> Floats:
    """Degrees to `[N, 3]` unit vectors. An unknown place is NaN in both."""
    lat, lon = np.radians(lat), np.radians(lon)
    points = np.empty((len(lat), 3))
    across = np.cos(lat)
    points[:, 0], points[:, 1], points[:, 2] = (
        across * np.cos(lon),
        across * np.sin(lon),
        np.sin(lat),
    )
    return points


def arc_km(cosine: Floats) -> Floats:
    """The haversine distance between unit vectors, from their float64 inner products."""
    km: Floats = np.subtract(1, cosine, out=np.empty(cosine.shape, np.float32))
    km *= 0.5
    np.arcsin(np.sqrt(km.clip(0, 1, out=km), out=km), out=km)
    km *= 2 * EARTH_RADIUS_KM
    return km
