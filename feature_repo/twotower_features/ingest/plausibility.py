"""Whether the log agrees with the rule of reach. Where it does not, a unit is often wrong."""

from collections.abc import Iterator
from math import ceil

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import Dataset
from twotower_core.data.request_batch import Requests
from twotower_core.errors import InputError
from twotower_core.geo.distance import arc_km, to_points
from twotower_core.reach import reach
from twotower_core.spec import Spec

_LIMITS = ("lat", "radius_km", "listed_from", "listed_until", "hours", "groups")
_OFTEN = 0.2  # Sound logs break the rule too: stores deliver past their stated distance.
_SAMPLE = 20_000
_BLOCK = 200
_KM_IN_MILE = 1.609
_FAR_KM = 300  # No local market is this wide, and a swap within one is seldom less.


def out_of_reach(spec: Spec, dataset: Dataset, warnings: list[str]) -> float:
    """The share of events whose item was out of their reach, in an even sample of a large log."""
    if not _limits_reach(dataset.items) or dataset.events.is_empty():
        return 0.0
    trips = _trips(spec, dataset)
    warnings += [*_unplaced(spec, dataset), *_distances(trips.drop_nans())]
    too_far = (trips["km"].fill_nan(None) >= trips["radius"]).fill_null(False)
    otherwise = (trips["missed"] & ~too_far & trips["placed"]).sum() / trips.height
    if otherwise > _OFTEN:
        warnings.append(
            f"{otherwise:.0%} of events are for items that were closed, unlisted or on another "
            "shelf. Check `timezone`, `items.hours`, `items.listed` and `items.groups`."
        )
    return float(trips["missed"].to_numpy().mean())


def share_out_of_reach(spec: Spec, dataset: Dataset) -> float:
    """The same share, with no search for its cause."""
    if not _limits_reach(dataset.items) or dataset.events.is_empty():
        return 0.0
    return float(_trips(spec, dataset)["missed"].to_numpy().mean())


def _limits_reach(items: pl.DataFrame) -> bool:
    return any(items[column].count() for column in _LIMITS)


def _trips(spec: Spec, dataset: Dataset) -> pl.DataFrame:
    """Some events, each against its own item."""
    events = dataset.events.gather_every(ceil(dataset.events.height / _SAMPLE))
    chosen = dataset.items.filter(pl.col("id").is_in(events["item"].implode()))
    catalogue = Catalogue.of(chosen, spec.timezone)
    rows = catalogue.rows(events["item"])
    requests = Requests(
        time=events["time"].dt.epoch("us").to_numpy(),
        lat=events["lat"].to_numpy(),
        lon=events["lon"].to_numpy(),
        max_km=np.full(events.height, np.inf, np.float32),
        group=catalogue.shelves.codes(events["group"]),
        columns={},
    )
    reached = np.empty(events.height, bool)
    for block in np.array_split(np.arange(events.height), ceil(events.height / _BLOCK)):
        distinct, own = np.unique(rows[block], return_inverse=True)
        mask = reach(catalogue, requests.take(block), distinct).mask
        reached[block] = mask[np.arange(len(block)), own]
    places, swapped = catalogue.points[rows], to_points(requests.lon, requests.lat)
    return pl.DataFrame(
        {
            "missed": ~reached,
            "km": arc_km((requests.points * places).sum(axis=1)),
            "swapped": arc_km((swapped * places).sum(axis=1)),
            "radius": catalogue.radius_km[rows],
            "placed": ~np.isnan(places[:, 0]) | (not catalogue.located),
        }
    )


def _unplaced(spec: Spec, dataset: Dataset) -> Iterator[str]:
    events, items = dataset.events, dataset.items
    if not items["lat"].count():
        if items["radius_km"].count():
            yield "`items.radius_km` limits nothing, as no item has a location."
        return
    if count := events["lat"].null_count():
        advice = "" if spec.events.location else " Name the user's place in `events.location`."
        yield (
            f"{count:,} of {events.height:,} events have no location, though items have one. "
            f"They count as near every item.{advice}"
        )
    if count := items.filter(pl.col("lat").is_null(), pl.col("radius_km").is_not_null()).height:
        yield (
            f"{count:,} of {items.height:,} items have a radius but no location, "
            "so no request with a location is offered them."
        )


def _distances(trips: pl.DataFrame) -> Iterator[str]:
    if trips.is_empty():
        return
    km, radius = pl.col("km"), pl.col("radius")
    swapped, beyond, beyond_miles, usual_km, usual_radius = trips.select(
        swapped=((km > _FAR_KM) & (pl.col("swapped") < km / 10)).mean(),
        beyond=(km >= radius).mean(),
        beyond_miles=(km >= radius * _KM_IN_MILE).mean(),
        usual_km=km.median(),
        usual_radius=radius.filter(radius.is_finite()).median(),
    ).row(0)
    if swapped:
        problem = (
            f"{swapped:.1%} of events are far from their item, and near it with latitude and "
            "longitude swapped. Check `events.location` and `items.location`."
        )
        if swapped > 0.5:
            raise InputError(problem)
        yield problem
    usual = f"The usual distance is {usual_km:,.1f} km and the usual radius {usual_radius or 0:,g}."
    out = f"{beyond:.0%} of events are out of reach, beyond their item's radius. {usual}"
    if beyond > _OFTEN and beyond_miles < beyond / 10:
        yield f"{out} Is `items.radius_km` in miles?"
    elif beyond > 2 * _OFTEN:
        yield f"{out} Is `items.radius_km` too small, or in another unit?"
    elif usual_radius and usual_radius > max(_FAR_KM, 100 * usual_km):
        yield f"{usual} Is `items.radius_km` in metres?"
