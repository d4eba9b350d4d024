"""The one rule for what a request may be offered, in training, evaluation and serving alike."""

from dataclasses import dataclass

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.geo.distance import arc_km


@dataclass(frozen=True)
class Reach:
    """Whether each item is in reach of each request, and how far, as `[requests, rows]`."""

    mask: Bools
    km: Floats | None  # NaN where either place is unknown; None if no item has a place.


def reach(
    catalogue: Catalogue, requests: Requests, rows: Ints, available: Bools | None = None
) -> Reach:
    """Which of some items are near enough, listed, open and on the shelf for each request.

    A request with no place is near everything. An item with no place is near only where neither
    side sets a limit. `available` has an entry for every catalogue row and describes today, so
    serving passes it and replays of the past do not.
    """
    km = None
    if catalogue.located:
        km = arc_km(requests.points @ catalogue.points.take(rows, axis=0).T)
        limit = catalogue.radius_km[rows]
        if np.isfinite(requests.max_km).any():
            limit = np.minimum(limit, requests.max_km[:, None], dtype=np.float32)
        mask = (km < limit) | (limit == np.inf) | np.isnan(requests.lat)[:, None]
    else:
        mask = np.ones((len(requests), len(rows)), bool)
    if available is not None:
        mask &= available[rows]
    if catalogue.listed:
        since, until = catalogue.listed
        mask &= (since[rows] <= requests.time[:, None]) & (requests.time[:, None] < until[rows])
    if catalogue.hours:
        mask &= catalogue.hours.is_open(requests.time, rows)
    if (requests.group != NO_GROUP).any():
        mask &= catalogue.shelves.holds(requests.group, rows)
    return Reach(mask, km)


def candidates(catalogue: Catalogue, requests: Requests) -> Ints:
    """Ascending rows that include everything in reach of some requests, and little else.

    It stays small when the requests are near each other or share a group.
    """
    cells, shelf = _cells_and_shelf(catalogue, requests)
    if shelf is not None and len(shelf) < catalogue.cells.count(cells):
        return shelf
    return catalogue.cells.rows(cells)


def count_candidates(catalogue: Catalogue, requests: Requests) -> int:
    """How many `candidates` there are, in a time that does not grow with their number."""
    cells, shelf = _cells_and_shelf(catalogue, requests)
    return min(catalogue.cells.count(cells), len(catalogue) if shelf is None else len(shelf))


def _cells_and_shelf(catalogue: Catalogue, requests: Requests) -> tuple[Ints, Ints | None]:
    """The cells around some requests, and the rows of their group if they share one."""
    cells, group = catalogue.cells.covering(requests.points, requests.max_km), requests.group[0]
    is_shared = group != NO_GROUP and (requests.group == group).all()
    return cells, catalogue.shelves.shelf(group) if is_shared else None
