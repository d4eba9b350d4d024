"""With a rolling export, users have still seen the items of events that left it."""

import shutil
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.shop import Shop, live
from tests.features.store.exports import in_small_pieces
from twotower_core.settings import Settings
from twotower_features.materialization.erasure import erase_user

ORDERS = [
    ("ann", "a", 1),
    ("forget_me", "b", 2),
    ("ann", "b", 3, "click"),
    ("bob", "f", 4),
    ("ann", "c", 5),
    ("ann", "d", 6),
    ("ann", "e", 7),
]
WINDOW = ORDERS[3:]


@pytest.mark.parametrize("history", [1, 100])
def test_items_stay_seen_but_a_row_removed_inside_the_window_does_not(shop, history):
    shop = shop.under(history=history)
    shop.materialize(ORDERS, 10)
    shop.materialize([WINDOW[0], *WINDOW[2:]], 20)
    assert (shop.seen("ann"), shop.seen("forget_me")) == ("abde", "b")
    assert (shop.history("forget_me"), shop.users()) == ([], ["ann", "bob"])
    assert shop.offline(20, feature="item_count") == {"ann": 4, "bob": 1, "forget_me": 1}


@pytest.mark.slow
@pytest.mark.parametrize("history", [1, 100])
def test_a_window_rolls_over_many_shards(shop, monkeypatch, history):
    in_small_pieces(monkeypatch, shard=8, sample=100)
    shop, users = shop.under(history=history), [f"user {n}" for n in range(8)]
    orders = [(user, item, 10 * at + 1) for at, item in enumerate("abcd") for user in users]
    for hour in range(3):
        shop.materialize([row for row in orders if row[2] > 10 * hour], 100 + hour)
    assert len(shop.stored(orders[16:]).shards) > 2
    assert {shop.seen(user) for user in users} == {"abcd"}
    assert {shop.history(user)[-1][0] for user in users} == {"d" if history == 1 else "c"}


def test_a_stray_old_row_does_not_hide_that_the_window_moved(shop):
    stray, crowd = ("old", "f", 0), [("bob", "a", second) for second in range(10, 400)]
    shop.materialize([stray, ("ann", "b", 5), *crowd[:300], ("ann", "c", 200)], 500)
    shop.materialize([stray, *crowd[50:]], 600)
    assert (shop.seen("ann"), shop.history("ann")) == ("b", [])


def test_a_window_that_has_not_moved_writes_nothing(shop):
    shop.materialize(ORDERS, 10)
    shop.materialize(WINDOW, 20)
    files = {file: file.stat().st_mtime_ns for file in shop.repo.rglob("*.parquet")}
    assert shop.materialize(WINDOW, 30).users == 0
    assert {file: file.stat().st_mtime_ns for file in shop.repo.rglob("*.parquet")} == files


def test_a_retraction_and_an_erasure_reach_events_before_the_window(shop):
    shop.materialize([("ann", "a", 0), *ORDERS], 10)
    shop.materialize(WINDOW, 20)
    shop.journal.retract([live("ann", "a", 1), live("ann", "b", 3, kind="click")])
    erase_user(shop.spec, shop.settings, "forget_me")
    assert shop.traces("forget_me") == []
    assert shop.materialize(WINDOW, 30).users == 1
    assert (shop.seen("ann"), shop.knows("forget_me")) == ("acde", False)


def test_each_release_has_seen_the_kinds_that_it_counts(shop):
    edited = shop.under(weights={"ORDER": 1})
    edited.materialize(ORDERS, 10, kept=[shop])
    edited.materialize(WINDOW, 20, kept=[shop], items="cdef")
    assert (shop.seen("ann"), edited.seen("ann")) == ("abcde", "acde")


def test_a_backfill_neither_moves_the_window_nor_sees_later_events(shop):
    shop.materialize(ORDERS, 10)
    shop.materialize(WINDOW, 20)
    shop.materialize(WINDOW, 2)
    assert shop.offline(2, feature="seen_item_ids") == {"ann": ["a"]}
    assert shop.materialize(WINDOW, 30).users == 0


def test_an_export_that_reaches_back_again_answers_for_its_rows(shop):
    for cutoff, orders in enumerate([ORDERS, WINDOW, ORDERS, [ORDERS[0], *WINDOW]], start=10):
        shop.materialize(orders, cutoff)
    assert shop.seen("ann") == "acde"


@pytest.mark.parametrize("history", [1, 100])
def test_what_a_store_without_expiry_files_had_seen_is_kept(shop, history):
    shop = shop.under(history=history)
    shop.materialize([*ORDERS, ("17.0", "a", 2)], 10)
    shutil.rmtree(shop.repo / "expiry")
    shop.journal.retract([live("ann", "c", 5)])
    shop.materialize(WINDOW, 20)
    assert (shop.seen("ann"), shop.seen("17")) == ("abde", "a")


event = st.tuples(st.sampled_from(["ann", "bob"]), st.sampled_from("abcdef"), st.integers(1, 12))
step = st.tuples(st.integers(0, 4), st.integers(0, 11))


@pytest.mark.slow
@pytest.mark.usefixtures("unregistered")
@given(st.sets(event, min_size=4, max_size=12), st.lists(step, max_size=3), st.integers(1, 4))
def test_seen_items_are_those_of_every_row_not_removed_inside_the_window(events, steps, history):
    with tempfile.TemporaryDirectory() as home:
        shop, start, ever = Shop(Settings(home=Path(home))).under(history=history), 0, set(events)
        for cutoff, (forward, removed) in enumerate([(0, None), *steps], start=20):
            start += forward
            window = sorted(each for each in ever if each[2] >= start)
            if removed is not None and window:
                ever.remove(window.pop(removed % len(window)))
            shop.materialize([*window, ("cat", "a", start)], cutoff)
            for user in ("ann", "bob"):
                assert set(shop.seen(user)) == {item for who, item, _ in ever if who == user}
