import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.worlds import allowed, as_requests, catalogue_of, km_between, worlds
from twotower_core import ranking
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.dataset import ITEMS, conform
from twotower_core.data.request_batch import Requests
from twotower_core.model.score import DISTANCE_SCALES_KM, ItemVectors, Queries, score
from twotower_core.ragged import offsets_of
from twotower_core.ranking import rank, rank_by
from twotower_core.reach import reach


def split(feeds):
    return [part.tolist() for part in np.split(feeds.rows, feeds.offsets[1:-1])]


def ragged(lists):
    return offsets_of(np.array([len(each) for each in lists])), np.concatenate(lists)


def by_table(table):
    return lambda at, rows, km: np.array(table, np.float32)[at][:, rows]


def scattered(rng, count):
    """Places in three towns, one of them on the date line; some are unknown."""
    towns = np.array([[40.7, -74.0], [41.0, -74.3], [-16.8, 180.0], [np.nan, np.nan]])
    places = towns[rng.choice(4, count, p=[0.5, 0.3, 0.18, 0.02])]
    lat, lon = (places + rng.normal(0, 0.08, (count, 2))).T
    return lat, (lon + 180) % 360 - 180


def catalogue_with(count, **columns):
    items = pl.DataFrame({"id": [f"{row:05}" for row in range(count)], **columns}, nan_to_null=True)
    return Catalogue.of(conform(items, ITEMS, {}), "UTC")


def requests_at(lat, lon):
    count = len(lat)
    return Requests(np.zeros(count, int), lat, lon, np.full(count, np.inf), np.full(count, -1), {})


def anywhere(count):
    return requests_at(np.full(count, np.nan), np.full(count, np.nan))


def test_best_first_and_ties_by_row():
    table = [[1, 3, -2, 3, 0.0, -0.0, -1]]
    assert split(rank_by(by_table(table), catalogue_with(7), anywhere(1), 9)) == [
        [1, 3, 0, 4, 5, 6, 2]
    ]
    assert split(rank_by(by_table(table), catalogue_with(7), anywhere(1), 1)) == [[1]]


def test_nothing_asked_or_nothing_near_gives_empty_feeds():
    catalogue = catalogue_with(1, lat=[10.0], lon=[10.0], radius_km=[5.0])
    far = requests_at(np.array([50.0, 10.0, -50.0]), np.array([0.0, 10.0, 0.0]))
    assert split(rank_by(by_table([[1]] * 3), catalogue, far, 5)) == [[], [0], []]
    assert len(rank_by(by_table([]), catalogue, anywhere(0), 5)) == 0


@given(worlds(), st.integers(1, 12), st.integers(0, 2**32))
def test_feeds_follow_the_plain_statement_of_the_rules(world, k, seed):
    items, asks = world
    rng, catalogue = np.random.default_rng(seed), catalogue_of(items)
    item_at = {catalogue.row_of[item.id]: item for item in items}
    table = rng.integers(-3, 4, (len(asks), len(items)))
    excluded = [rng.integers(0, len(items), rng.integers(4)) for _ in asks]
    limit = np.flatnonzero(rng.random(len(items)) < 0.8) if rng.random() < 0.5 else None

    feeds = rank_by(
        by_table(table),
        catalogue,
        as_requests(asks, catalogue),
        k,
        available=catalogue.available,
        excluded=ragged(excluded),
        rows=limit,
    )

    expected = []
    for ask, scores, unwanted in zip(asks, table, excluded, strict=True):
        rows = {catalogue.row_of[name] for name in allowed(items, ask)} - set(unwanted)
        rows = [row for row in rows if item_at[row].available and (limit is None or row in limit)]
        expected.append(sorted(rows, key=lambda row, scores=scores: (-scores[row], row))[:k])
    assert split(feeds) == expected
    pairs = [(at, row) for at, rows in enumerate(expected) for row in rows]
    assert feeds.score.tolist() == [table[pair] for pair in pairs]
    km = [km_between(asks[at], item_at[row]) for at, row in pairs]
    assert feeds.km == pytest.approx(km, abs=1e-3, rel=1e-4)


@pytest.mark.parametrize("located", [True, False])
@pytest.mark.parametrize(("count", "k"), [(1, 10), (400, 7), (400, 300)])
def test_blocks_of_neighbours_equal_scoring_everything(monkeypatch, located, count, k):
    monkeypatch.setattr(ranking, "_PAIRS_AT_MOST", 30_000)
    rng, size = np.random.default_rng(count), 3000
    lat, lon = scattered(rng, size)
    places = {"lat": lat, "lon": lon, "radius_km": rng.uniform(2, 12, size)} if located else {}
    catalogue, requests = catalogue_with(size, **places), requests_at(*scattered(rng, count))
    items = ItemVectors(rng.normal(size=(size, 8)).astype(np.float32), 8, np.empty((size, 0)))
    offsets, own = ragged([np.unique(rng.integers(0, size, 20)) for _ in range(count)])
    queries = Queries(
        rng.normal(size=(count, 8)).astype(np.float32),
        -rng.random((count, len(DISTANCE_SCALES_KM)), np.float32),
        offsets,
        own,
        rng.normal(0, 8, len(own)).astype(np.float32),
    )

    feeds = rank(catalogue, items, requests, queries, k)

    rows = np.arange(size)
    near = reach(catalogue, requests, rows)
    exact = score(queries, queries.vectors @ items.vectors.T, near.km, rows)
    for scores, mask, feed in zip(exact, near.mask, split(feeds), strict=True):
        assert mask[feed].all()
        assert len(set(feed)) == len(feed)
        np.testing.assert_allclose(scores[feed], np.sort(scores[mask])[::-1][:k], atol=1e-4)
