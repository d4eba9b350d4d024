"""An edit to the signature changes no live answer until a model trained under it is promoted."""

from contextlib import closing, suppress
from datetime import timedelta

import polars as pl
import pytest

from tests.conftest import END
from tests.services import free_port
from twotower import InputError, RecommendRequest, RefusedError
from twotower_serving.retrieval.reloader import ReleaseReloader

pytestmark = pytest.mark.slow


def kinds(**weights):
    return {"column": "action", "weights": weights}


def edit_everything(shop):
    shop.configure(model={"history": 1}, timezone="Asia/Muscat")
    shop.edit("events", kind=kinds(ORDER=1, Click=0.9), features={"platform": "text"}, query=None)
    shop.edit("items", features={"price": "category"})
    shop.edit("users", features={"household": "category", "plan": "text"})


def point_at_other_columns(shop):
    shop.export(
        "events",
        shop.table("events").with_columns(
            kind=pl.col("action").reverse(), north=pl.col("lat") + 0.004
        ),
    )
    shop.export("items", shop.table("items").with_columns(north=pl.col("lat") + 0.004))
    shop.edit("events", kind=kinds(click=0.2, order=1) | {"column": "kind"})
    for table in ("events", "items"):
        shop.edit(table, location={"lat": "north", "lon": "lon"})


def rename_columns(shop):
    shop.export("events", shop.table("events").rename({"action": "kind", "search_text": "words"}))
    shop.export("items", shop.table("items").rename({"lat": "north"}))
    shop.edit("events", kind=kinds(click=0.2, order=1) | {"column": "kind"}, query="words")
    shop.edit("items", location={"lat": "north", "lon": "lon"})


def feeds(shop, alias="champion"):
    """Many users' ids and scores on the evening after the log ends."""
    last = (
        shop.table("events")
        .sort("created_at")
        .unique("customer_id", keep="last")
        .sort("customer_id")
    )
    asked = {
        "time": (END + timedelta(hours=23)).replace(tzinfo=None),
        "context": {"platform": "ios"},
    }
    with shop.project.open(alias, "memory") as live:
        answers = [
            live.recommend(
                RecommendRequest(user_id=user, lat=lat, lon=lon, only_new=only_new, **asked)
            )
            for user, lat, lon in last.select("customer_id", "lat", "lon").head(40).rows()
            for only_new in (False, True)
        ]
    assert not any(answer["degraded"] for answer in answers)
    return [[(item["id"], round(item["score"], 4)) for item in each["items"]] for each in answers]


@pytest.fixture(scope="module")
def fresh(early_shop, tmp_path_factory):
    """Version 1's feeds under its own spec, once it has taken in the newest export."""
    shop = early_shop.copy_to(tmp_path_factory.mktemp("unedited"))
    stale = feeds(shop)
    shop.project.refresh()
    assert feeds(shop) != stale
    return feeds(shop)


@pytest.mark.parametrize(
    "edit",
    [
        lambda shop: shop.configure(model={"history": 1}),
        lambda shop: shop.edit("events", kind=kinds(order=1)),
        lambda shop: shop.edit("events", kind=None, location=None),
        edit_everything,
        point_at_other_columns,
        rename_columns,
    ],
    ids=["history", "a kind", "kinds and places", "everything", "other columns", "renamed columns"],
)
def test_a_refresh_keeps_the_champion_fresh_under_its_own_signature(shop, fresh, edit):
    edit(shop)
    shop.project.refresh()
    assert feeds(shop) == fresh


@pytest.mark.usefixtures("one_milvus")
def test_a_challenger_a_rollback_and_an_old_version_each_get_their_own_data(shop, fresh):
    shop.project.refresh()
    original = shop.path.read_text()
    edit_everything(shop)
    shop.configure(gate={"approval": "manual", "min_sessions": 100})
    with suppress(RefusedError):
        shop.run()
    assert "champion" in shop.project.report().read_text()
    assert feeds(shop) == fresh
    second = feeds(shop, "challenger")
    assert second != fresh

    edited = shop.path.read_text()
    shop.path.write_text(original)
    shop.project.refresh()
    assert (feeds(shop), feeds(shop, "challenger")) == (fresh, second)

    shop.path.write_text(edited)
    shop.project.promote()
    shop.project.refresh()
    assert feeds(shop) == second
    assert shop.project.rollback() == "1"
    assert feeds(shop) == fresh

    shop.project.promote("2")
    shop.configure(gate={"min_sessions": 100})
    assert shop.run().verdict.outcome == "promote"  # Version 1 is no longer kept.
    shop.project.refresh()
    assert shop.project.promote("1") == "1"
    assert feeds(shop) == fresh


@pytest.mark.parametrize("gone", ["a column", "a kind"])
@pytest.mark.usefixtures("one_milvus")
def test_without_the_champions_inputs_a_refresh_stops_and_a_retrain_waits(shop, fresh, gone):
    shop.project.refresh()
    if gone == "a column":
        shop.export("users", shop.table("users").drop("plan"))
        shop.edit("users", features={"diet": "category"})
    else:
        shop.export(
            "events", shop.table("events").with_columns(pl.col("action").replace("click", "view"))
        )
        shop.edit("events", kind=kinds(view=0.2, order=1))

    with pytest.raises(InputError, match=r"as version 1 was trained to read them.*`(plan|click)`"):
        shop.project.refresh(accept_changes=True)
    assert shop.run().verdict.outcome == "await approval"
    assert feeds(shop) == fresh

    shop.project.promote()
    assert "version 1" in shop.project.refresh().record.data.warnings[-1]
    with pytest.raises(InputError, match="It cannot be served"):
        shop.project.rollback()
    assert shop.feed()["release"] == "2"


@pytest.mark.usefixtures("one_milvus")
def test_a_server_does_not_follow_the_alias_to_a_version_with_an_old_catalogue(shop):
    shop.export("items", shop.table("items").drop("rating"))
    shop.edit("items", features={"cuisine": "category"})
    shop.run()
    shop.project.promote()
    project = shop.project
    project.refresh()
    reloader = ReleaseReloader(project.spec, project.settings, "champion", "memory")
    with closing(reloader):
        reloader.poll()
        project.registry.point("champion", "1")
        reloader.poll()
        assert (reloader.retriever().index.version, reloader.faults) == ("2", ["release"])


def test_an_hourly_run_keeps_the_champion_fresh_while_mlflow_is_down(shop, monkeypatch):
    shop.project.refresh()
    before = feeds(shop)
    shop.configure(model={"history": 1})
    with monkeypatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{free_port()}")
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        shop.project.materialize()
    assert feeds(shop) == before
