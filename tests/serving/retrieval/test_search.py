"""One contract for both searches: the feed is the brute-force top k under the full score."""

import itertools
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conftest import END
from tests.training.evaluation.markets import market_of
from tests.worlds import Ask, Item, allowed, as_requests, catalogue_of, km_between, worlds
from twotower_core.data.clock import HOUR
from twotower_core.data.history import History
from twotower_core.geo.cells import Cells
from twotower_core.model.popularity import COUNTS, RHYTHMS, Popularity
from twotower_core.model.score import score
from twotower_core.settings import Settings
from twotower_serving.index import clustering
from twotower_serving.index.building import build_index
from twotower_serving.index.lists import Eligible
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.client import Milvus
from twotower_serving.index.snapshots import Snapshot
from twotower_serving.retrieval.search import MemorySearch, MilvusSearch

pytestmark = pytest.mark.slow

SPEC = market_of([("ann", "a", 0)]).spec
_names = itertools.count()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = Settings(home=tmp_path_factory.mktemp("home"))
    with lite.connect(home):
        yield home


def index_of(catalogue, release, home, rng):
    popularity = Popularity(rng.random((len(catalogue), COUNTS + RHYTHMS), np.float32))
    snapshot = Snapshot(f"world_{next(_names)}", END, catalogue, popularity)
    return build_index(SPEC, home, "1", release, snapshot)


def check(index, searches, items, ask, k, rng):
    catalogue, request = index.catalogue, as_requests([ask], index.catalogue)
    own = rng.integers(len(catalogue), size=rng.integers(8))
    history = History(
        np.array([0, len(own)]),
        own,
        request.time - HOUR * np.arange(1, len(own) + 1),
        np.ones(len(own), np.float32),
        np.full(len(own), ask.lat),
        np.full(len(own), ask.lon),
    )
    query = index.release.embed_queries(catalogue, index.items, request, history)
    excluded = rng.integers(len(catalogue), size=rng.integers(4))
    available = catalogue.available & (rng.random(len(catalogue)) > 0.1)

    by_id = {item.id: item for item in items}
    km = np.array([[km_between(by_id[id], ask) for id in catalogue.ids]], np.float32)
    rows = np.arange(len(catalogue))
    scores = score(query, query.vectors @ index.items.vectors.T, km, rows)[0]
    offered = {catalogue.row_of[id] for id in allowed(items, ask)}
    offered = {row for row in offered if available[row]} - set(excluded)
    best = np.sort(scores[list(offered)])[::-1][:k]

    for search in searches:
        feed, as_meant = search.find(Eligible(catalogue, request, available, excluded), query, k)
        assert as_meant
        assert len(set(feed.rows)) == len(best)
        assert set(feed.rows) <= offered
        np.testing.assert_allclose(feed.score, best, atol=2e-3)
        np.testing.assert_allclose(feed.score, scores[feed.rows], atol=2e-3)
        np.testing.assert_allclose(feed.km, km[0, feed.rows], atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("similarity", ["dot", "cosine", "euclidean", "hadamard"])
@settings(max_examples=12)
@given(world=worlds(), seed=st.integers(0, 2**32))
def test_both_searches_give_the_brute_force_feed(
    similarity, tiny_release, home, monkeypatch, world, seed
):
    (items, asks), rng = world, np.random.default_rng(seed)
    monkeypatch.setattr(clustering, "_USUAL_ROWS", 8)  # So that tiny worlds have borders too.
    catalogue = catalogue_of(items)
    offsets = np.append(np.arange(0, len(items), 4), len(items))
    catalogue = replace(catalogue, cells=Cells.of(offsets, catalogue.points, catalogue.radius_km))
    index = index_of(catalogue, tiny_release(similarity), home, rng)
    with closing(MilvusSearch(index)) as milvus:
        for ask, k in itertools.product(asks, (1, 3, 100)):
            check(index, [MemorySearch(index), milvus], items, ask, k, rng)


@pytest.fixture(scope="module")
def town(tiny_release, home):
    """Thousands of items astride the date line."""
    rng = np.random.default_rng(0)
    places = rng.normal((-16.8, 180), 0.05, (3000, 2))
    items = [
        Item(f"item {n}", lat, (lon + 180) % 360 - 180, radius_km=rng.uniform(2, 12))
        for n, (lat, lon) in enumerate(places)
    ]
    return items, index_of(catalogue_of(items), tiny_release("cosine"), home, rng)


@pytest.mark.parametrize("k", [10, 100, 1000])
def test_a_feed_longer_than_milvus_is_asked_for_is_still_exact(town, k):
    (items, index), rng = town, np.random.default_rng(k)
    with closing(MilvusSearch(index)) as milvus:
        for item in items[:8]:
            ask = Ask(END + timedelta(hours=k), item.lat, item.lon)
            check(index, [MemorySearch(index), milvus], items, ask, k, rng)


def test_a_collection_that_has_lost_rows_is_not_trusted(town, tiny_release, home):
    items, rng = town[0][:50], np.random.default_rng(0)
    index = index_of(catalogue_of(items), tiny_release("cosine"), home, rng)
    request = as_requests([Ask(END, items[0].lat, items[0].lon)], index.catalogue)
    nothing = np.zeros(0, np.int64)
    history = History(np.zeros(2, np.int64), nothing, nothing, *np.zeros((3, 0), np.float32))
    query = index.release.embed_queries(index.catalogue, index.items, request, history)
    asked = Eligible(index.catalogue, request, index.catalogue.available, nothing), query, 10
    with closing(MilvusSearch(index)) as search, Milvus.connect(home) as milvus:
        milvus.client.delete(index.name, ids=list(range(45)))
        feed, as_meant = search.find(*asked)
    assert not as_meant
    assert feed.rows.tolist() == MemorySearch(index).find(*asked)[0].rows.tolist()
