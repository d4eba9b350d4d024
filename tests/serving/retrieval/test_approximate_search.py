"""Among many items the search visits few, on Milvus Lite and on a server, and loses little."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.conftest import END
from tests.milvus import milvus_server
from twotower.simulator import simulate
from twotower_core.data.clock import to_micros
from twotower_core.data.market import Market
from twotower_core.geo.cells import Cells
from twotower_core.settings import Settings
from twotower_serving.index import clustering
from twotower_serving.index.building import build_index
from twotower_serving.index.lists import Eligible, Lists
from twotower_serving.index.milvus import lite
from twotower_serving.index.milvus.client import Milvus, MilvusDownError
from twotower_serving.index.snapshots import take_snapshot
from twotower_serving.retrieval.search import MemorySearch, MilvusSearch
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit

pytestmark = pytest.mark.slow

ITEMS, NOTHING = 24_000, np.zeros(0, np.int64)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with milvus_server(tmp_path_factory.mktemp("milvus")) as server:
        yield server


@pytest.fixture(scope="module", params=["placeless on Lite", "located on a server"])
def crowd(request, training_once, tmp_path_factory):
    """A market with every item in reach, the sessions it was not fitted to, and both searches."""
    simulation = simulate(6000, 300, ITEMS, 1, end=END, in_reach=ITEMS, hours=False, shelves=True)
    dataset, home = simulation.dataset(), Settings(home=tmp_path_factory.mktemp("home"))
    unset = ["radius_km", *(["lat", "lon"] if "placeless" in request.param else [])]
    nulls = (pl.lit(None, dataset.items[name].dtype).alias(name) for name in unset)
    dataset = replace(dataset, items=dataset.items.with_columns(nulls))
    if "server" in request.param:
        server = request.getfixturevalue("server")
        home = home.model_copy(update={"milvus_uri": server.uri, "milvus_token": server.token})
    fitted, unseen = (
        Market(simulation.spec, replace(dataset, events=dataset.events.filter(half)))
        for half in (pl.col("user").hash() % 2 == 0, pl.col("user").hash() % 2 == 1)
    )
    with training_once():
        release = fit(fitted, default_split(fitted)).final
    with ExitStack() as stack:
        stack.enter_context(lite.connect(home))
        snapshot = take_snapshot(fitted, home, END)
        index = build_index(fitted.spec, home, "1", release, snapshot, fitted)
        yield unseen, stack.enter_context(closing(MilvusSearch(index))), MemorySearch(index)


def asked(market, index, session, available=None, excluded=NOTHING, **changes):
    one = market.sessions.take(np.array([-1 - session % 500]) + len(market.sessions))
    request, catalogue = replace(one.requests, **changes), index.catalogue
    query = index.release.embed_queries(
        catalogue, index.items, request, one.history(market.log, 50)
    )
    available = catalogue.available if available is None else available
    return Eligible(catalogue, request, available, excluded), query


def test_other_users_get_their_exact_feeds_from_a_few_of_the_items(crowd, monkeypatch):
    market, through, memory = crowd
    visited, search = [], Milvus.search

    def noted(milvus, name, layout, numbers, *rest):
        visited.append(lists.cells.count(numbers))
        return search(milvus, name, layout, numbers, *rest)

    lists, shares = through.index.lists(), []
    monkeypatch.setattr(Milvus, "search", noted)
    for session in range(100):
        question = *asked(market, through.index, session, group=np.array([-1])), 100
        (feed, is_sound), (exact, _) = through.find(*question), memory.find(*question)
        assert is_sound and len(feed.rows) == len(exact.rows) == 100
        shares.append(np.isin(exact.rows, feed.rows).mean())
    assert np.mean(shares) >= 0.99
    assert len(visited) > 50 and np.mean(visited) < ITEMS / 3


@settings(max_examples=40)
@given(
    seed=st.integers(0, 2**32),
    k=st.sampled_from([1, 10, 100, 1000]),
    open_share=st.sampled_from([0, 0.002, 0.05, 0.5, 1]),
    max_km=st.sampled_from([0.3, 3, np.inf]),
)
def test_whatever_is_barred_a_feed_is_never_short_and_has_true_scores(
    crowd, seed, k, open_share, max_km
):
    (market, through, memory), rng = crowd, np.random.default_rng(seed)
    available, max_km = rng.random(ITEMS) < open_share, np.array([max_km])
    best = memory.find(*asked(market, through.index, seed, available, max_km=max_km), 300)[0].rows
    question = asked(market, through.index, seed, available, best[::2], max_km=max_km)
    (feed, is_sound), (everything, _) = through.find(*question, k), memory.find(*question, ITEMS)

    assert is_sound and len(set(feed.rows)) == min(k, len(everything.rows))
    scores = dict(zip(everything.rows, everything.score, strict=True))
    np.testing.assert_allclose(feed.score, [scores[row] for row in feed.rows], atol=1e-3)
    if len(everything.rows) < 500:
        np.testing.assert_allclose(feed.score, everything.score[:k], atol=1e-3)


def test_similar_items_are_found_among_a_few(crowd):
    market, through, memory = crowd
    nowhere = {"lat": np.array([np.nan]), "lon": np.array([np.nan]), "group": np.array([-1])}
    shares = []
    for row in range(0, ITEMS, 300):
        eligible, _ = asked(market, through.index, 0, excluded=np.array([row]), **nowhere)
        eligible = replace(
            eligible, request=replace(eligible.request, time=np.array([to_micros(END)]))
        )
        found, exact = (search.similar(eligible, row, 100).rows for search in (through, memory))
        assert len(found) == 100 and row not in found
        shares.append(np.isin(exact, found).mean())
    assert np.mean(shares) >= 0.99
    # With places and so few events the vectors have no clusters, and the search stays exact.
    assert through.index.catalogue.located or through.index.neighbours().effort < ITEMS / 4


def test_the_layout_suits_the_milvus_and_the_lists_hold_each_item_once(crowd):
    index = crowd[1].index
    lists = index.lists()
    with Milvus.connect(index.settings) as milvus:
        partitions = len(milvus.client.list_partitions(index.name)) - 1  # Less the default.
    assert len(lists) > 16
    assert partitions in (range(8, 17) if index.settings.milvus_uri else [len(lists)])
    assert sorted(lists.order) == list(range(ITEMS))
    assert Lists.from_bytes(lists.to_bytes()).effort == lists.effort


@pytest.mark.parametrize("token", ["root:hunter2", None])
def test_a_wrong_token_is_named_as_the_cause(server, tmp_path, token):
    settings = Settings(home=tmp_path, milvus_uri=server.uri, milvus_token=token)
    with pytest.raises(MilvusDownError, match="TWOTOWER_MILVUS_TOKEN"), Milvus.connect(settings):
        pass


@pytest.mark.parametrize("rows", [1, 300, 256_000, 5_000_000])
def test_runs_are_whole_cells_and_fewer_than_a_thousand(rows):
    cells = Cells(np.append(np.arange(0, rows, 100), rows), None, None, None)
    runs = clustering._runs(cells)
    assert len(runs) <= 1000 and runs[[0, -1]].tolist() == [0, rows]
    assert np.isin(runs, cells.offsets).all()
