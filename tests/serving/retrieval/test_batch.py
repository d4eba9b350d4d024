from datetime import datetime

import polars as pl
import pytest

from twotower_core.errors import InputError
from twotower_serving.retrieval import batch
from twotower_serving.retrieval.reloader import open_retriever
from twotower_serving.retrieval.requests import RecommendRequest

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def retriever(live):
    with open_retriever(live.spec, live.settings, search="memory") as retriever:
        yield retriever


@pytest.mark.parametrize("only_new", [False, True])
def test_a_batch_gives_each_request_its_own_feed(retriever, simulation, monkeypatch, only_new):
    monkeypatch.setattr(batch, "_AT_ONCE", 7)
    placed = pl.int_range(pl.len()) % 3 > 0
    requests = simulation.events.tail(30).select(
        "weather",
        user_id="customer_id",
        time=pl.col("created_at").dt.replace_time_zone(None),
        lat=pl.when(placed).then("lat"),
        lon=pl.when(placed).then("lon"),
        query="search_text",
        max_km=pl.when(pl.int_range(pl.len()) % 4 == 0).then(2.5),
    )
    found = retriever.recommend_batch(requests, 5, only_new)
    assert found["request"].is_sorted()
    for number, row in enumerate(requests.iter_rows(named=True)):
        context = {"weather": row.pop("weather")}
        alone = RecommendRequest(**row, context=context, k=5, only_new=only_new)
        items, own = retriever.recommend(alone)["items"], found.filter(request=number)
        assert own.select("user_id", "rank", "item_id").rows() == [
            (row["user_id"], rank, item["id"]) for rank, item in enumerate(items, 1)
        ]
        assert own["score"].to_list() == pytest.approx([each["score"] for each in items], abs=1e-3)


def test_no_requests_give_no_rows(retriever):
    found = retriever.recommend_batch(pl.DataFrame(schema={"user_id": pl.String}), 5)
    assert found.is_empty()
    assert "item_id" in found


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"user": ["a"]}, "need a `user_id` column"),
        ({"user_id": ["a", None]}, "Request 2: `user_id`"),
        ({"user_id": ["a"], "lat": [91.0], "lon": [0.0]}, "Request 1: `lat`: .* 90"),
        ({"user_id": ["a"], "lat": [1.0], "lon": [float("nan")]}, "both `lat` and `lon`"),
        ({"user_id": ["a"], "lat": ["north"]}, "`lat` should be a number"),
        ({"user_id": ["a"], "time": ["noon"]}, "should hold datetimes"),
        ({"user_id": ["a"], "group": ["aisle"]}, "group `aisle`"),
        ({"user_id": ["a"], "time": [datetime.fromisoformat("2025-01-01")]}, "1 needs `lat`"),
    ],
)
def test_a_bad_request_is_named(retriever, columns, message):
    with pytest.raises(InputError, match=message):
        retriever.recommend_batch(pl.DataFrame(columns), 5)


def test_a_pandas_frame_gives_the_same_batch(retriever, simulation):
    requests = simulation.events.tail(5).select(
        "lat", "lon", user_id="customer_id", time="created_at"
    )
    feeds = retriever.recommend_batch(requests.to_pandas(), 3)
    assert feeds.height
    assert feeds.equals(retriever.recommend_batch(requests, 3))
