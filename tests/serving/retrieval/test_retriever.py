"""Markets of other shapes than the shared home's."""

from dataclasses import replace

import polars as pl
import pytest

from benchmarks.in_memory import stored
from tests.conftest import END
from tests.serving.steps import ids
from twotower_core.data.market import Market
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_features.materialization.materialize import materialize
from twotower_serving.index.building import build_index
from twotower_serving.index.milvus import lite
from twotower_serving.index.snapshots import take_snapshot
from twotower_serving.retrieval.requests import RankRequest, RecommendRequest, SimilarRequest
from twotower_serving.retrieval.retriever import Retriever

pytestmark = pytest.mark.slow

ASKED = {"user_id": "u", "time": END}


@pytest.fixture(scope="module")
def shop(market, release, tmp_path_factory):
    """No item has a place or hours, and each is on two shelves."""
    settings = Settings(home=tmp_path_factory.mktemp("shop"))
    nothing = [
        pl.lit(None, market.dataset.items[name].dtype).alias(name)
        for name in ("lat", "lon", "hours")
    ]
    items = market.dataset.items.with_columns(
        *nothing, available=True, groups=pl.concat_list(pl.lit("all"), "item.cuisine")
    )
    placeless = Market(market.spec, replace(market.dataset, items=items))
    materialize(stored(placeless, settings), settings, END)
    snapshot = take_snapshot(placeless, settings, END)
    with lite.connect(settings):
        yield market.spec, settings, build_index(market.spec, settings, "1", release, snapshot)


@pytest.fixture(params=["milvus", "memory"])
def retriever(shop, request):
    with Retriever(*shop, request.param) as retriever:
        retriever.warm_up()
        yield retriever


def test_without_places_everything_is_in_reach_and_no_place_is_needed(retriever):
    catalogue = retriever.index.catalogue.ids.to_list()
    for place in ({"lat": 1, "lon": 2, "max_km": 3}, {}):
        feed = retriever.recommend(RecommendRequest(**ASKED, k=1000, explain=True, **place))
        assert (sorted(ids(feed)), feed["degraded"], feed["cold"]) == (sorted(catalogue), [], True)
        assert {item["distance_km"] for item in feed["items"]} == {None}
        assert max(abs(item["parts"]["distance"]) for item in feed["items"]) < 1e-6
    assert ids(retriever.rank(RankRequest(**ASKED, item_ids=catalogue))) == ids(feed)
    assert len(retriever.similar(SimilarRequest(item_id=catalogue[0]))["items"]) == 10


def test_a_group_ranks_one_shelf(retriever):
    items = retriever.index.catalogue.items
    cuisine = items["item.cuisine"][0]
    shelf = set(items.filter(pl.col("item.cuisine") == cuisine)["id"])
    everything = ids(retriever.recommend(RecommendRequest(**ASKED, k=1000)))
    best = [item for item in everything if item in shelf][:3]
    assert ids(retriever.recommend(RecommendRequest(**ASKED, group=cuisine, k=3))) == best

    batch = pl.DataFrame({"user_id": ["u", "u"], "time": END, "group": [None, cuisine]})
    assert retriever.recommend_batch(batch, 3)["item_id"].to_list() == everything[:3] + best
    with pytest.raises(InputError, match="Did you mean `all`"):
        retriever.recommend(RecommendRequest(**ASKED, group="alll"))
