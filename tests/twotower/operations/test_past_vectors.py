from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from tests.conftest import END
from tests.features.store.exports import in_small_pieces
from tests.twotower.conftest import EARLY
from twotower import EmbedRequest, InputError

pytestmark = pytest.mark.slow


def orders(shop):
    """The events as requests, in no order of user or time."""
    names = {"user_id": "customer_id", "item_id": "store_id", "time": "created_at"}
    return shop.table("events").select("lat", "lon", **names).sample(400, shuffle=True, seed=0)


def test_a_vector_is_the_one_that_was_served_then(shop):
    asked = orders(shop).unique("user_id", keep="first", maintain_order=True).head(20)
    asked = asked.with_columns(time=pl.lit(EARLY + timedelta(hours=1)))
    asked[0, "user_id"], asked[1, "lat"], asked[1, "lon"] = "a stranger", None, None
    shop.export("events", shop.table("events").filter(pl.col("created_at") < EARLY))
    found = shop.project.embed(asked)
    assert found["request"].to_list() == list(range(20))
    with shop.project.open(search="memory") as live:
        for request, row in zip(asked.to_dicts(), found.to_dicts(), strict=True):
            served = live.embed(EmbedRequest(item_ids=[request.pop("item_id")], **request))
            assert row["vector"] == pytest.approx(served["vector"], abs=0.02)
            assert row["item_vector"] == pytest.approx(served["items"][0]["vector"], abs=0.02)


def test_nothing_from_its_time_on_changes_a_vector_and_learned_rows_are_marked(shop):
    asked, events = orders(shop), shop.table("events")
    whole = shop.project.embed(asked)
    assert whole["learned"].to_list() == (asked["time"] < EARLY).to_list()
    assert whole.select("user_id", "item_id", "time").equals(
        asked.select("user_id", "item_id", "time")
    )

    cut = asked["time"].sort()[200]
    shop.export("events", events.filter(pl.col("created_at") < cut))
    cut_short, until = shop.project.embed(asked), asked["time"] <= cut
    for name in ("vector", "item_vector"):
        np.testing.assert_allclose(
            *(each.filter(until)[name].to_numpy() for each in (whole, cut_short)), atol=1e-5
        )
    assert not np.allclose(*(each["vector"].to_numpy() for each in (whole, cut_short)), atol=0.01)


def test_in_a_log_of_dates_a_request_sees_nothing_of_its_own_day(shop):
    asked, day = orders(shop).tail(1), pl.col("created_at").dt.truncate("1d")
    events = shop.table("events").with_columns(day)
    shop.configure(timezone="UTC")
    shop.export("events", events)
    with_that_day = shop.project.embed(asked)
    shop.export("events", events.filter(day < asked["time"].dt.truncate("1d")[0]))
    np.testing.assert_allclose(
        *(each["vector"].to_numpy() for each in (with_that_day, shop.project.embed(asked))),
        atol=1e-5,
    )


def test_shards_and_parts_give_the_same_rows(shop, monkeypatch):
    from twotower.operations import past_vectors

    asked = orders(shop)
    whole = shop.project.embed(asked)
    in_small_pieces(monkeypatch, shard=1500, sample=1000, chunk=3000)
    for name, size in (("_USERS_AT_ONCE", 90), ("_REQUESTS_AT_ONCE", 9), ("_ROWS_IN_A_PART", 150)):
        monkeypatch.setattr(past_vectors, name, size)
    parts = list(shop.project.embed_in_parts(asked))
    assert [len(part) for part in parts] == [150, 150, 100]
    np.testing.assert_allclose(pl.concat(parts)["vector"], whole["vector"], atol=1e-4)
    stranger = asked.head(1).with_columns(user_id=pl.lit("nobody"))
    assert np.isfinite(shop.project.embed(stranger)["vector"].to_numpy()).all()
    assert shop.project.embed(asked.clear()).schema == whole.schema


def test_a_request_that_is_repeated_for_other_items_keeps_its_vector(shop):
    asked = orders(shop).head(5)
    others = asked.with_columns(pl.col("item_id").reverse())
    found = shop.project.embed(pl.concat([asked, others.reverse(), asked.with_columns(lat=10.0)]))
    once, again, moved = np.split(found["vector"].to_numpy(), 3)
    np.testing.assert_array_equal(once, again[::-1])
    assert (np.abs(once - moved).max(axis=1) > 0.01).all()
    np.testing.assert_allclose(found["item_vector"][:5], found["item_vector"][5:10], atol=1e-6)


def test_an_erased_user_is_a_stranger(shop):
    asked = orders(shop).head(1).with_columns(time=END)
    shop.project.erase(asked["user_id"][0])
    found = shop.project.embed(pl.concat([asked, asked.with_columns(user_id=pl.lit("nobody"))]))
    np.testing.assert_allclose(*found["vector"].to_numpy(), atol=1e-5)


def test_the_command_writes_all_or_nothing(shop, cli, tmp_path):
    asked, requests, out = orders(shop).head(30), tmp_path / "asked.csv", tmp_path / "out.parquet"
    asked.write_csv(requests)
    status, _, messages = cli("embed", shop.path, "--requests", requests, "--out", out)
    assert status == 0
    assert f"the time of {(asked['time'] < EARLY).sum()} of them" in messages
    assert pl.read_parquet(out).equals(shop.project.embed(asked))

    written = out.read_bytes()
    for broken, complaint in (
        (asked.drop("time"), "time"),
        (asked.with_columns(pl.col("time").shift()), "Request 1 needs a `time`"),
        (asked.with_columns(item_id=pl.lit("gone")), "`gone` is not in the catalogue"),
    ):
        broken.write_csv(requests)
        status, _, messages = cli("embed", shop.path, "--requests", requests, "--out", out)
        assert (status, complaint in messages, out.read_bytes()) == (2, True, written)
    with pytest.raises(InputError, match="need a `time` column"):
        shop.project.embed(asked.drop("time"))
