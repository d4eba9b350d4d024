"""The journal keeps its effect across a change of database, and from 0.1.0's spelling of ids."""

import hashlib
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import orjson
import polars as pl
import pytest
import redis

from tests.features.shop import Shop, at, live
from twotower_core.data.clock import to_micros
from twotower_core.settings import Settings
from twotower_features.journal.journal import Journal
from twotower_features.materialization.erasure import erase_user
from twotower_features.online.database import LIVE_EVENTS, FeaturesMissingError, StoreDownError
from twotower_features.online.redis import RedisDatabase

pytestmark = pytest.mark.usefixtures("unregistered")

ORDERS = [("ann", "a", 1), ("ann", "b", 2), ("forget_me", "a", 3), ("forget_too", "a", 4)]


@pytest.fixture
def before(tmp_path):
    """A shop on SQLite with a live event, a retraction, two closures and an erased user."""
    shop = Shop(Settings(home=tmp_path))
    shop.materialize(ORDERS, 10)
    shop.journal.append([live(user, "c", 11) for user in ("ann", "forget_me", "forget_too")])
    shop.journal.retract([live("ann", "b", 2)])
    shop.journal.set_closed(["e", "f"], True)
    erase_user(shop.spec, shop.settings, "forget_me")
    return shop


@pytest.fixture
def after(before, redis_url):
    return Shop(Settings(home=before.settings.home, redis_url=redis_url))


def flush(shop):
    with redis.from_url(shop.settings.redis_url) as client:
        client.flushall()


@pytest.mark.slow
def test_a_move_to_redis_keeps_the_whole_journal(before, after):
    assert after.journal.closed() == {"e", "f"}
    assert before.history("ann") == [("c", 11), ("a", 1)]  # A mere look at Redis takes nothing.
    after.journal.append([live("forget_me", "d", 12)])
    after.materialize(ORDERS, 20)
    assert after.history("ann") == [("c", 11), ("a", 1)]
    assert (after.under().journal.closed(), after.traces("forget_me")) == ({"e", "f"}, [])


@pytest.mark.slow
@pytest.mark.parametrize("materialized", [False, True])
def test_an_id_erased_after_the_move_is_gone_from_sqlite_too(after, materialized):
    if materialized:
        after.materialize(ORDERS, 20)
    erase_user(after.spec, after.settings, "forget_too")
    assert (after.traces("forget_too"), after.under().journal.closed()) == ([], {"e", "f"})


@pytest.mark.slow
def test_a_reopened_item_is_not_closed_again(after, tmp_path_factory):
    with ThreadPoolExecutor(4) as pool:
        journals = [Journal(after.spec, after.settings) for _ in range(4)]
        list(pool.map(lambda journal: journal.set_closed(["e"], False), journals))
    assert after.under().journal.closed() == {"f"}

    other_host = Settings(home=tmp_path_factory.mktemp("host"), redis_url=after.settings.redis_url)
    Journal(after.spec, other_host).set_closed(["f"], False)
    assert after.under().journal.closed() == set()
    flush(after)
    assert "e" not in after.under().journal.closed()


@pytest.mark.slow
@pytest.mark.parametrize("stored", [False, True], ids=["before the write", "after it"])
def test_an_interrupted_move_is_completed(after, monkeypatch, stored):
    def killed(database, *, change=RedisDatabase.change, **changes):
        if "notes" not in changes:
            return change(database, **changes)
        if stored:
            change(database, **changes)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RedisDatabase, "change", killed)
        after.journal.closed()
    assert (after.under().journal.closed(), after.entries()) == ({"e", "f"}, 3)


@pytest.mark.slow
def test_what_a_server_still_writes_to_sqlite_is_carried_too(before, after):
    assert before.journal.closed() == {"e", "f"}
    after.materialize(ORDERS, 20)
    after.journal.set_closed(["e"], False)
    before.journal.append([live("ann", "d", 21)])
    before.journal.set_closed(["a"], True)
    restarted = after.under()
    assert (restarted.history("ann")[0], restarted.journal.closed()) == (("d", 21), {"a", "f"})


@pytest.mark.slow
def test_erasures_hold_on_the_way_back_and_on_returning(before, after):
    after.materialize(ORDERS, 20)
    erase_user(after.spec, after.settings, "forget_too")
    with pytest.raises(FeaturesMissingError):
        before.history("ann")
    before.journal.append([live("forget_too", "d", 21)])
    before.materialize(ORDERS, 30)
    assert before.traces("forget_too") == []

    erase_user(before.spec, before.settings, "ann")
    assert not after.under().knows("ann")


@pytest.mark.slow
def test_erasures_hold_in_an_emptied_redis(after):
    after.materialize(ORDERS, 20)
    flush(after)
    after.journal.append([live("forget_me", "d", 21), live("ann", "d", 21)])
    assert (after.entries(), after.traces("forget_me")) == (1, [])


@pytest.mark.slow
@pytest.mark.parametrize("room", [0, 30_000, 120_000, 10**7])
def test_a_full_redis_stores_all_of_a_call_or_none(tmp_path, redis_url, room):
    shop = Shop(Settings(home=tmp_path, redis_url=redis_url))
    shop.materialize(ORDERS)
    ids = [f"{n:040}" for n in range(1000)]
    with redis.from_url(redis_url) as client:
        client.config_set("maxmemory", client.info("memory")["used_memory"] + room)
    calls = [
        (lambda: shop.journal.append([live(user, "a", 1) for user in ids]), shop.entries),
        (lambda: shop.journal.set_closed(ids, True), lambda: len(shop.journal.closed())),
    ]
    stored = []
    for call, count in calls:
        try:
            call()
            stored.append(1000)
        except StoreDownError:
            stored.append(0)
        assert count() == stored[-1]
    assert stored == [1000 * (room == 10**7)] * 2
    assert shop.under().history("ann") == [("b", 2), ("a", 1)]


@pytest.mark.slow
def test_a_move_made_under_0_1_0_revives_no_closure_and_no_erased_user(before, after):
    after.database.set_note("through", at(20).isoformat())
    pseudonym = hashlib.sha256(b"forget_too").hexdigest()
    (after.repo / "erased" / pseudonym).touch()
    after.database.add("erased", [pseudonym])
    assert (after.journal.closed(), after.knows("forget_too")) == (set(), False)
    after.materialize(ORDERS, 30)
    assert after.under().journal.closed() == set()
    assert b"forget_too" not in (after.repo / "online.db").read_bytes()


def test_sqlite_keeps_no_copy_of_an_erased_id_in_unused_space(tmp_path):
    shop = Shop(Settings(home=tmp_path))
    shop.journal.append([live(user, "a", 1) for user in ("ann", "forget_me", "zoe")])
    with closing(sqlite3.connect(shop.repo / "online.db")) as database:
        # Leaves the row's bytes behind, as moving it to another page sometimes does.
        database.executescript(
            "PRAGMA secure_delete = OFF; DELETE FROM sets WHERE member LIKE '%forget_me%';"
        )
    shop.database.erase(["nobody"])
    assert shop.traces("forget_me") == [shop.repo / "online.db"]
    shop.database.erase(["forget_me"])
    assert (shop.traces("forget_me"), shop.entries()) == ([], 2)


def store_as_written(shop, user, item, seconds, retracted=False):
    fields = [user, to_micros(at(seconds)), item, "order", retracted, None, None]
    shop.database.add(LIVE_EVENTS, [orjson.dumps(fields).decode()])


def test_entries_and_closures_with_ids_as_written_keep_their_effect(shop):
    orders = [("17", "a", 1), ("17", "b", 2)]
    shop.materialize(orders, 10)
    shop.database.delete_note("normalized")
    store_as_written(shop, "17.0", " c", 11)
    store_as_written(shop, " 17", "b ", 2, retracted=True)
    shop.database.change(added={"closed": ["8.0", "e\u0301", "f"]}, notes={"closed": "1"})

    upgraded = shop.under()
    assert upgraded.history("17") == [("c", 11), ("a", 1)]
    upgraded.journal.set_closed(["8"], False)
    assert upgraded.journal.closed() == {"\xe9", "f"}
    upgraded.materialize([*orders, ("17", "c", 11)], 20)
    assert (upgraded.offline(20), upgraded.entries()) == ({"17": ["c", "a"]}, 1)


@pytest.mark.parametrize(
    ("written", "user"),
    [("17850.0", "17850"), ("Zoe\u0308", "Zo\xeb"), (" ann", "ann"), ("a\xa0b", "a b")],
)
def test_an_erasure_of_an_id_as_written_holds(shop, written, user):
    (shop.repo / "erased").mkdir()
    (shop.repo / "erased" / hashlib.sha256(written.encode()).hexdigest()).touch()
    assert shop.journal.erased(pl.Series([user, "1785"])).to_list() == [True, False]
    shop.journal.append([live(user, "a", 1)])
    assert shop.entries() == 0


def test_an_erasure_reaches_rows_stored_with_the_id_as_written(shop):
    shop.materialize([("ann", "a", 1), ("987654321.0", "a", 2)])
    erase_user(shop.spec, shop.settings, "987654321")
    assert shop.traces("987654321") == []
