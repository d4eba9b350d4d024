"""Each kept release reads features made under its own signature, whatever the spec says now."""

import itertools
import shutil

import pytest
import redis

from tests.features.materialization.failing_disk import FailingDisk
from tests.features.shop import Shop, at, live
from twotower_core.errors import InputError
from twotower_core.settings import Settings
from twotower_features.materialization import pruning
from twotower_features.materialization.erasure import erase_user
from twotower_features.materialization.materialize import materialize
from twotower_features.online.database import FeaturesMissingError, StoreDownError
from twotower_features.online.layout import LAYOUT, is_key
from twotower_features.online.redis import RedisDatabase
from twotower_features.online.sqlite import SqliteDatabase

pytestmark = pytest.mark.slow

ORDERS = [("ann", "a", 1), ("ann", "b", 2, "click"), ("bob", "c", 3)]
LATER = [*ORDERS, ("ann", "d", 15)]
USERS = {"id": ["ann", "zoe"], "user.size": ["2", "3"]}
CHAMPION = {"features": {"size": "category"}}
EDITED = {"features": {"size": "number"}, "history": 1}
EDITS = {
    "history": CHAMPION | {"history": 1},
    "retyped": {"features": {"size": "number"}},
    "removed": {},
    "respelled": CHAMPION | {"weights": {"Click": 0.25, "ORDER": 1}},
    "fewer kinds": CHAMPION | {"weights": {"order": 1}},
    "no kinds": CHAMPION | {"weights": None},
    "time zone": CHAMPION | {"timezone": "Asia/Tokyo"},
}


@pytest.fixture
def champion(shop):
    champion = shop.under(**CHAMPION)
    champion.materialize(ORDERS, 10, users=USERS)
    return champion


def answers(shop):
    return "".join(item for item, _ in shop.history("ann")), shop.profile("ann")


def pinned(shop):
    folders = [folder.name for folder in (shop.repo / "offline").iterdir()]
    return sorted(set(filter(is_key, [*folders, *shop.database.note_names()])))


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_leaves_the_champion_fresh_and_as_it_was(champion, edit):
    champion.under(**edit).materialize(LATER, 20, kept=[champion], users=USERS)
    assert answers(champion) == ("dba", {"user.size": "2"})
    assert champion.read(["ann"]).history.weight.tolist() == [1, 0.25, 1]
    assert champion.users() == ["ann", "bob"]


def test_feasts_views_follow_the_spec_and_a_revert_leaves_nothing_pinned(champion):
    edited = champion.under(**EDITED)
    edited.materialize(LATER, 20, kept=[champion], users=USERS)
    assert (answers(edited), edited.offline(20)["ann"]) == (("d", {"user.size": 2}), ["d"])
    views = pinned(champion)
    assert len(views) == 2

    champion.materialize(LATER, 30, kept=[champion], users=USERS)
    assert (answers(champion), pinned(champion)) == (("dba", {"user.size": "2"}), [])
    left = champion.database.read_users(["ann"], ((views[0], "times"), (views[1], "size")), ("-",))
    assert left[0] == [(None, None, None)]
    assert not edited.store.serves(edited.spec.signature)
    with pytest.raises(FeaturesMissingError, match="twotower refresh"):
        edited.history("ann")


def test_a_difference_that_touches_no_view_costs_nothing(champion):
    reweighted = champion.under(**CHAMPION, weights={"order": 2, "click": 1})
    other = champion.stored(ORDERS, users=USERS)
    market = reweighted.stored(ORDERS, users=USERS)
    assert materialize(market, champion.settings, at(20), others=[other]).users == 0
    assert (pinned(champion), "tally" in vars(other)) == ([], False)


def test_a_frozen_release_keeps_its_values_and_its_live_events(champion):
    edited = champion.under(**EDITED)
    champion.journal.append([live("ann", "d", 15)])
    for cutoff in (20, 30):
        orders = [*LATER, ("ann", "e", 16)]
        edited.materialize(orders, cutoff, frozen=[champion], users=USERS | {"user.size": [7, 8]})
        assert answers(champion) == ("dba", {"user.size": "2"})
        assert answers(edited) == ("e", {"user.size": 7})

    edited.materialize(LATER[1:], 40, kept=[champion], users=USERS)
    assert (answers(champion)[0], champion.entries()) == ("db", 0)


def test_a_frozen_release_shares_the_views_that_the_spec_leaves_alone(champion):
    champion.journal.append([live("ann", "d", 15)])
    champion.under().materialize([*LATER, ("ann", "e", 16)], 20, frozen=[champion])
    assert (answers(champion), champion.entries()) == (("edba", {"user.size": "2"}), 0)


def test_a_backfill_under_an_edit_changes_nothing_online(champion):
    edited = champion.under(**EDITED)
    assert not edited.materialize(ORDERS, 5, users=USERS).online
    assert answers(champion) == ("ba", {"user.size": "2"})
    assert not edited.store.serves(edited.spec.signature)


@pytest.mark.parametrize("role", ["kept", "frozen"])
def test_views_without_keys_serve_every_release_until_they_are_keyed(champion, role):
    champion.database.delete_note(LAYOUT)
    edited = champion.under(**EDITED)
    assert edited.store.serves(edited.spec.signature)
    assert answers(champion) == ("ba", {"user.size": "2"})
    edited.materialize(ORDERS, 20, users=USERS, **{role: [champion]})
    assert answers(champion) == ("ba", {"user.size": "2"})
    assert answers(edited) == ("b", {"user.size": 2})


def test_a_reader_that_slept_through_an_edit_follows_its_features(champion):
    assert answers(champion) == ("ba", {"user.size": "2"})
    champion.under(**EDITED).materialize(LATER, 20, kept=[champion], users=USERS)
    assert answers(champion) == ("dba", {"user.size": "2"})
    champion.under(**EDITED).materialize(LATER, 30, users=USERS)
    with pytest.raises(FeaturesMissingError):
        answers(champion)


def test_a_new_store_serves_no_release(shop):
    shop.journal.append([live("ann", "a", 1)])
    assert not shop.store.serves(shop.spec.signature)
    with pytest.raises(FeaturesMissingError):
        shop.history("ann")


def test_a_redis_emptied_during_a_run_is_not_taken_for_complete(tmp_path, redis_url, unregistered):
    shop = Shop(Settings(home=tmp_path, redis_url=redis_url))
    shop.materialize(ORDERS, 10)
    with redis.from_url(redis_url) as client, pytest.raises(StoreDownError, match="was emptied"):
        materialize(shop.stored(LATER), shop.settings, at(20), lambda *_: client.flushall())
    with pytest.raises(FeaturesMissingError):
        shop.history("ann")
    shop.materialize(LATER, 20)
    assert shop.history("bob") == [("c", 3)]


@pytest.mark.parametrize("role", ["kept", "frozen"])
def test_erasure_reaches_pinned_views(champion, role):
    orders = [*ORDERS, ("forget_me", "a", 4)]
    users = {"id": ["forget_me"], "user.size": ["2"]}
    champion.materialize(orders, 20, users=users)
    champion.under(**EDITED).materialize(orders, 30, users=users, **{role: [champion]})
    assert champion.knows("forget_me")
    erase_user(champion.spec, champion.settings, "forget_me")
    assert (champion.knows("forget_me"), champion.traces("forget_me")) == (False, [])


def test_pruning_reaches_pinned_views(champion, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT_PINNED", 1)
    edited, orders = champion.under(**CHAMPION, history=1), list(ORDERS)
    for cutoff in range(20, 70, 10):
        orders.append(("ann", "d", cutoff - 1))
        edited.materialize(orders, cutoff, kept=[champion], users=USERS)
        pruning.prune(edited.spec, edited.settings)
    (view,) = pinned(champion)
    assert len(list((champion.repo / "offline" / view).iterdir())) <= 2
    assert answers(champion)[0] == "dddddba"


def test_the_served_release_names_the_default_kind_and_either_may_know_one(shop):
    edited, signature = shop.under(weights={"ORDER": 1, "rating": 2}), shop.spec.signature
    edited.materialize([], kept=[shop])
    kinds = {"a": None, "b": "Click", "c": "RATING"}
    edited.journal.append([live("ann", item, 1, kind=k) for item, k in kinds.items()], signature)
    assert (shop.seen("ann"), edited.seen("ann")) == ("ab", "ac")
    with pytest.raises(InputError, match="The kinds are click, order, ORDER, rating"):
        edited.journal.append([live("ann", "a", 1, kind="zzz")], signature)


def test_entries_keep_matching_after_kinds_are_respelled(shop):
    shop.journal.append([live("ann", "a", 1), live("ann", "d", 4), live("ann", "e", 5)])
    shop.journal.retract([live("ann", "b", 2, kind="click")])
    respelled = shop.under(weights={"Click": 0.25, "ORDER": 1})
    respelled.journal.retract([live("ann", "e", 5)])
    respelled.materialize(ORDERS)
    assert respelled.history("ann") == [("d", 4), ("a", 1)]
    assert (respelled.offline(10**6)["ann"], shop.entries()) == (["a"], 3)


def test_a_live_event_stays_until_every_release_that_counts_it_has_it(shop):
    edited = shop.under(weights={"order": 1, "rating": 2})
    edited.journal.append([live("ann", "a", 1, kind="rating"), live("ann", "b", 2, kind="order")])
    rows = [("ann", "a", 1, "rating"), ("ann", "b", 2)]
    shifted = shop.stored([("ann", "b", 3602)])  # As another time zone reads it.
    materialize(edited.stored(rows), shop.settings, at(9000), others=[shifted])
    assert (shop.entries(), edited.history("ann")) == (1, [("b", 2), ("a", 1)])


@pytest.mark.parametrize("role", ["kept", "frozen"])
def test_no_reader_sees_another_signatures_values_at_any_write(champion, monkeypatch, role):
    edited, seen = champion.under(**EDITED), []

    def watched(write):
        def attempt(*arguments):
            write(*arguments)
            assert answers(champion) == ("ba", {"user.size": "2"})
            if edited.store.serves(edited.spec.signature):
                seen.append(answers(edited))

        return attempt

    for database in (SqliteDatabase, RedisDatabase):
        for name in ("write", "delete", "set_note"):
            monkeypatch.setattr(database, name, watched(getattr(database, name)))
    edited.materialize(ORDERS, 20, users=USERS, **{role: [champion]})
    champion.materialize(ORDERS, 30, users=USERS, **{role: [edited]})
    assert len(seen) > 10 and all(each == ("b", {"user.size": 2}) for each in seen)


@pytest.mark.parametrize("role", ["kept", "frozen"])
def test_a_failure_at_any_write_is_healed_by_a_revert(tmp_path, monkeypatch, unregistered, role):
    disk = FailingDisk(monkeypatch)
    Shop(Settings(home=tmp_path / "0")).under(**CHAMPION).materialize(ORDERS, 10, users=USERS)
    for step in itertools.count(1):
        home = shutil.copytree(tmp_path / "0", tmp_path / str(step))
        champion, disk.writes_left = Shop(Settings(home=home)).under(**CHAMPION), step
        try:
            champion.under(**EDITED).materialize(ORDERS, 20, users=USERS, **{role: [champion]})
            break
        except OSError:
            assert answers(champion) == ("ba", {"user.size": "2"})
        champion.materialize(LATER, 30, users=USERS)
        assert (answers(champion), pinned(champion)) == (("dba", {"user.size": "2"}), [])
    assert step > 20
