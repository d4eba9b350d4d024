import shutil

import polars as pl
import pytest

from tests.features.shop import Shop, at, live, shop_spec
from tests.features.vectors import publish_vectors
from twotower_core.settings import Settings
from twotower_features.materialization import pruning
from twotower_features.materialization.embeddings import published_release
from twotower_features.materialization.erasure import erase_user
from twotower_features.materialization.materialize import (
    Materialized,
    materialized_through,
    newest_event,
)
from twotower_features.materialization.pruning import prune
from twotower_features.materialization.writer import Writer

ORDERS = [("ann", "a", 1), ("ann", "b", 2), ("bob", "c", 3), ("cat", "a", 4)]


def test_only_what_changed_is_written(shop):
    assert materialized_through(shop.spec, shop.settings) is None
    assert shop.materialize(ORDERS, 10) == Materialized(users=3, items=6, online=True)
    assert shop.materialize(ORDERS, 20) == Materialized(users=0, items=0, online=True)
    assert shop.materialize([*ORDERS, ("bob", "d", 25)], 30).users == 1
    assert shop.history("bob") == [("d", 25), ("c", 3)]
    assert materialized_through(shop.spec, shop.settings) == at(30)


def test_the_newest_event_is_that_of_the_last_run_online(shop):
    assert newest_event(shop.spec, shop.settings) is None
    shop.materialize([*ORDERS, ("bob", "d", 25)], 20)
    shop.materialize(ORDERS, 2)
    assert newest_event(shop.spec, shop.settings) == at(4)


def test_an_event_at_the_cutoff_waits_for_the_next_one(shop):
    shop.materialize(ORDERS, 2)
    assert shop.history("ann") == [("a", 1)]


def test_a_cutoff_before_every_event_stores_no_user(shop):
    assert shop.materialize(ORDERS, 0).users == 0


def test_late_and_removed_rows_are_noticed(shop):
    shop.materialize(ORDERS, 10)
    assert shop.materialize([*ORDERS[:3], ("ann", "c", 0)], 20).users == 2
    assert shop.history("ann") == [("b", 2), ("a", 1), ("c", 0)]
    assert not shop.knows("cat")
    assert shop.offline(19) == {"ann": ["b", "a"], "bob": ["c"], "cat": ["a"]}
    assert shop.offline(20) == {"ann": ["b", "a", "c"], "bob": ["c"]}


def test_a_rerun_at_one_cutoff_replaces_the_first(shop):
    shop.materialize(ORDERS, 10)
    shop.materialize(ORDERS[1:], 10)
    assert shop.history("ann") == [("b", 2)]
    assert shop.offline(10)["ann"] == ["b"]


def test_the_history_is_cut_but_every_item_is_remembered(shop):
    shop.spec = shop_spec(history=1)
    shop.materialize(ORDERS, 10)
    assert (shop.history("ann"), shop.seen("ann")) == ([("b", 2)], "ab")
    shop.spec = shop_spec(history=5)
    shop.materialize(ORDERS, 20)
    assert shop.history("ann") == [("b", 2), ("a", 1)]


def test_profiles_follow_the_spec(shop):
    def profile(spec):
        columns = Shop(shop.settings, spec).read(["ann", "nobody"]).profile
        return {name: column.to_list() for name, column in columns.items()}

    shop.spec = first = shop_spec({"plan": "category", "size": "category"})
    shop.materialize(ORDERS, 10, users={"id": ["ann"], "user.plan": ["gold"], "user.size": ["2"]})
    assert profile(first) == {"user.plan": ["gold", None], "user.size": ["2", None]}

    shop.spec = second = shop_spec({"size": "number", "diets": "tags"})
    shop.materialize(ORDERS, 20, users={"id": ["ann"], "user.size": [2], "user.diets": [["vegan"]]})
    assert profile(second) == {"user.size": [2.0, None], "user.diets": [["vegan"], None]}

    shop.spec = shop_spec()
    shop.materialize(ORDERS, 30)
    features = tuple(("user_profile", name) for name in ("plan", "size", "diets"))
    assert shop.database.read_users(["ann"], features, ("through",))[0] == [(None,) * 4]


def test_a_backfill_changes_nothing_after_its_own_time(shop):
    orders = [*ORDERS, ("ann", "c", 15), ("ann", "d", 25)]
    shop.materialize(orders, 10)
    shop.materialize(orders, 30)
    newest = shop.offline(30)

    late = [*orders, ("bob", "e", 12), ("dan", "e", 13)]
    assert not shop.materialize(late, 20).online
    assert shop.offline(20) == newest | {"ann": ["c", "b", "a"], "bob": ["e", "c"], "dan": ["e"]}
    assert shop.offline(30) == newest
    assert shop.history("ann")[0] == ("d", 25)
    assert shop.history("bob") == [("c", 3)]
    assert materialized_through(shop.spec, shop.settings) == at(30)

    assert shop.materialize(late, 40).users == 2
    assert shop.history("bob") == [("e", 12), ("c", 3)]


def test_a_new_database_is_filled_in_full(shop):
    shop.materialize(ORDERS, 10)
    other = Shop(Settings(home=shop.settings.home.with_name("other")))
    shutil.copytree(shop.repo / "offline", other.repo / "offline")
    assert other.materialize(ORDERS, 20).users == 3
    assert other.history("bob") == [("c", 3)]


def test_projects_that_share_a_database_keep_apart(shop):
    other = Shop(shop.settings, shop_spec(name="big-corner-shop"))
    other.materialize([("zed", "a", 1)])
    shop.materialize(ORDERS)
    assert sorted(shop.store.sample(10)) == ["ann", "bob", "cat"]
    assert other.history("zed") == [("a", 1)]


@pytest.mark.slow
def test_pruning_bounds_the_offline_store(shop, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT_SNAPSHOTS", 2)
    orders = [*ORDERS, *(("ann", "d", 10 * hour + 5) for hour in range(1, 8))]
    for hour in range(1, 9):
        shop.materialize(orders, 10 * hour)
        recent = [shop.offline(10 * hour - back) for back in (0, 10)]
        prune(shop.spec, shop.settings)
        assert [shop.offline(10 * hour - back) for back in (0, 10)] == recent
    assert pl.read_parquet(shop.repo / "offline/user_history/*.parquet").height <= 6
    assert shop.materialize(orders, 90).users == 0


def publish_users(shop, release, seconds, **rows):
    return publish_vectors(shop, release, at(seconds), rows, {"a": [0, 1]})


def test_older_embeddings_go_only_offline(shop):
    publish_users(shop, "2", 20, ann=[3, 4])
    export = pl.read_parquet(publish_users(shop, "1", 10, ann=[1, 2]) / "users.parquet")
    assert export.rows() == [("ann", [3, 4], "2", at(20))]
    found = [shop.offline(time, "user_embedding", "vector") for time in (9, 10, 20)]
    assert found == [{}, {"ann": [1, 2]}, {"ann": [3, 4]}]


def test_the_published_release_is_named_only_while_it_is_whole(shop, monkeypatch):
    assert published_release(shop.spec, shop.settings) is None
    publish_users(shop, "2", 20, ann=[3, 4])
    publish_users(shop, "1", 10, ann=[1, 2])
    assert published_release(shop.spec, shop.settings) == "2"

    def users_only(writer, rows, *arguments, update=Writer.update, **options):
        if rows.view.name == "item_embedding":
            raise OSError("No space left on device")
        update(writer, rows, *arguments, **options)

    monkeypatch.setattr(Writer, "update", users_only)
    with pytest.raises(OSError, match="No space"):
        publish_users(shop, "3", 30, ann=[5, 6])
    assert published_release(shop.spec, shop.settings) is None


def test_erasure_leaves_no_trace_and_is_not_undone(shop):
    shop.spec = shop_spec({"plan": "category"})
    orders = [*ORDERS, ("forget_me", "a", 5), ("forget_me", "b", 15)]
    users = {"id": ["ann", "forget_me"], "user.plan": ["gold", "a secret plan"]}

    def run(cutoff):
        written = shop.materialize(orders, cutoff, users=users).users
        publish_users(shop, "1", cutoff, ann=[1, 2], forget_me=[3, 4])
        shop.journal.append([live("forget_me", "c", cutoff, query="a secret search")])
        return written

    run(10), run(20)
    erase_user(shop.spec, shop.settings, "forget_me")
    assert not shop.knows("forget_me")
    assert run(30) == 0
    assert not shop.knows("forget_me")
    assert shop.history("ann") == [("b", 2), ("a", 1)]
    assert shop.traces("forget_me") == shop.traces("a secret") == []


def test_vectors_made_before_an_erasure_are_not_published_after_it(shop):
    def erase():
        erase_user(shop.spec, shop.settings, "forget_me")

    vectors = {"forget_me": [3, 4]}, {"a": [0, 1]}
    assert publish_vectors(shop, "1", at(10), *vectors, before_publishing=erase) is None
    assert shop.traces("forget_me") == []


def test_an_items_events_are_counted_over_completed_days(shop):
    end = 30 * 86_400
    times = [end - days * 86_400 + second for days in (28, 7, 1, 0) for second in (-1, 0)]
    shop.materialize([("ann", "a", time) for time in times], end + 1)
    for name, count in {"events_1d": 2, "events_7d": 4, "events_28d": 6, "events_ever": 7}.items():
        assert shop.offline(end + 1, "item_popularity", name, "item_id")["a"] == count


@pytest.mark.slow
def test_erasure_outlives_the_database(tmp_path, redis_url, unregistered):
    shop = Shop(Settings(home=tmp_path))
    erase_user(shop.spec, shop.settings, "ann")
    moved = Shop(Settings(home=tmp_path, redis_url=redis_url))
    moved.materialize(ORDERS)
    assert (moved.knows("ann"), moved.knows("bob")) == (False, True)
