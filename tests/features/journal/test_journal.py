from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import numpy as np
import polars as pl
import pytest

from tests.features.shop import START, live
from twotower_core.data.clock import to_utc
from twotower_core.errors import InputError
from twotower_features.journal.journal import Journal
from twotower_features.lookup.users import UserFeatures

DAY = 86_400


def test_a_live_event_shows_at_once_with_its_weight_and_place(shop):
    shop.materialize([])
    shop.journal.append([live("ann", "a", 1), live("ann", "b", 2, kind="click", lat=1.5, lon=2.5)])
    history = shop.read(["ann"]).history
    assert history.weight.tolist() == [0.25, 1]
    np.testing.assert_equal([history.lat, history.lon], [[1.5, np.nan], [2.5, np.nan]])


def test_a_request_sees_earlier_rows_and_live_events_up_to_its_own_time(shop):
    shop.materialize([("ann", "a", 4), ("ann", "b", 5)])
    shop.journal.append([live("ann", "c", 5), live("ann", "d", 6)])
    assert shop.history("ann", time=5) == [("c", 5), ("a", 4)]


def test_a_repeat_counts_once_even_with_other_details(shop):
    shop.materialize([])
    shop.journal.append([live("ann", "a", 1), live("ann", "a", 1)])
    shop.journal.append([live("ann", "a", 1, kind="order", value=9.5)])
    assert shop.history("ann") == [("a", 1)]


def test_an_unknown_kind_refuses_the_whole_call(shop):
    with pytest.raises(InputError, match="Did you mean `click`"):
        shop.journal.append([live("ann", "a", 1), live("ann", "a", 2, kind="clik")])
    assert shop.entries() == 0


def test_ids_of_any_text_stay_apart(shop):
    users = ["7", "007", "", '7",', "7'; --", "7\0", "é\U0001f600", "7\\", "*"]
    shop.materialize([(user, "a", n + 1) for n, user in enumerate(users)])
    shop.journal.append([live(user, "b", n + 20) for n, user in enumerate(users)])
    for n, user in enumerate(users):
        assert shop.history(user) == [("b", n + 20), ("a", n + 1)]
    assert sorted(shop.store.sample(20)) == sorted(users)


def test_an_entry_stays_until_the_tables_hold_it(shop):
    shop.journal.append([live("ann", "a", 1), live("ann", "b", 2)])
    shop.materialize([("ann", "b", 2)])
    assert (shop.history("ann"), shop.entries()) == ([("b", 2), ("a", 1)], 1)


def test_a_backfill_drops_no_entry(shop):
    shop.materialize([("bob", "a", 1)], 20)
    shop.journal.append([live("ann", "a", 1)])
    shop.materialize([("ann", "a", 1)], 10)
    assert shop.history("ann") == [("a", 1)]


@pytest.mark.parametrize(
    ("sent", "exported", "count"),
    [
        (7.654321, 7, 1),
        (7.654321, 8, 1),
        (7, 7.654321, 1),
        (8, 7, 2),
        (100, 60, 1),
        (120, 60, 2),
        (DAY + 50_000, DAY, 1),
        (2 * DAY, DAY, 2),
    ],
)
def test_times_are_compared_at_the_precision_of_the_tables(shop, sent, exported, count):
    for _ in range(2):  # The second time, the client retries after the export.
        shop.journal.append([live("ann", "a", sent)])
        shop.materialize([("ann", "a", exported)])
        assert (len(shop.history("ann")), shop.entries()) == (count, count - 1)
    shop.journal.append([live("ann", "a", sent)])
    assert len(shop.history("ann")) == count


def test_a_retraction_holds_whenever_the_event_arrives(shop):
    orders = [("ann", "a", 1), ("ann", "b", 2), ("ann", "c", 3)]
    shop.materialize(orders[:2])
    shop.journal.retract([live("ann", "b", 2.25), live("ann", "c", 3)])
    shop.journal.append([live("ann", "c", 3)])
    assert (shop.history("ann"), shop.seen("ann")) == ([("a", 1)], "a")

    assert shop.stored(orders).sample.dataset.events["item"].to_list() == ["a"]
    shop.materialize(orders)
    assert (shop.offline(10**6), shop.entries()) == ({"ann": ["a"]}, 2)


def test_a_trial_is_merged_and_not_stored(shop):
    shop.materialize([("ann", "a", 1)])
    trial = [live("ann", "b", 2), live("bob", "c", 3)]
    assert shop.history("ann", trial=trial) == [("b", 2), ("a", 1)]
    assert shop.history("ann") == [("a", 1)]


def test_what_a_release_cannot_place_is_dropped(shop):
    shop.materialize([("ann", "a", 1), ("ann", "z", 2)], items="az")
    shop.journal.append([live("ann", "y", 3)])
    assert (shop.history("ann"), shop.seen("ann")) == ([("a", 1)], "a")


def test_a_release_without_kinds_counts_every_event_once(shop):
    plain = shop.under(weights=None)
    shop.materialize([("ann", "a", 1, "click")], kept=[plain])
    shop.journal.append([live("ann", "b", 2, kind="click")])
    assert plain.read(["ann"]).history.weight.tolist() == [1, 1]


def test_an_unknown_user_is_cold(shop):
    shop.materialize([])
    users, cold = shop.read(["x", "y"], seen=True), UserFeatures.cold(2)
    np.testing.assert_equal(vars(users.history), vars(cold.history))
    np.testing.assert_equal(users.seen, cold.seen)


def test_closing_reaches_other_workers_at_once(shop):
    other = Journal(shop.spec, shop.settings)
    assert other.closed() == frozenset()
    shop.journal.set_closed(["a", "b"], True)
    shop.materialize([("ann", "a", 1)])
    assert other.closed() == {"a", "b"}
    assert other.closed() is other.closed()
    shop.journal.set_closed(["a", "c"], False)
    assert other.closed() == {"b"}


def test_writers_lose_nothing_to_each_other(shop):
    shop.materialize([])

    def write(worker):
        journal = Journal(shop.spec, shop.settings)
        for second in range(worker, 40, 4):
            journal.append([live("ann", "a", second), live("ann", "b", 50)])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write, range(4)))
    assert shop.history("ann") == [("b", 50), *(("a", second) for second in range(39, -1, -1))]


@pytest.mark.parametrize(
    ("zone", "sent", "exported", "count"),
    [
        ("America/New_York", "2025-03-10 00:30", "2025-03-09", 2),  # After a day of 23 hours.
        ("America/New_York", "2025-03-09 23:30", "2025-03-09", 1),
        ("America/New_York", "2025-11-02 23:30", "2025-11-02", 1),  # In a day of 25.
        ("America/Santiago", "2025-09-07 12:00", "2025-09-07", 1),  # In one with no midnight.
    ],
)
def test_a_date_stands_for_its_local_day_however_long(shop, zone, sent, exported, count):
    times = to_utc(pl.Series(map(datetime.fromisoformat, (sent, exported))), zone)
    sent, exported = ((time - START).total_seconds() for time in times)
    shop, year = shop.under(timezone=zone), 365 * DAY
    shop.journal.append([live("ann", "a", sent)])
    shop.materialize([("ann", "a", exported)], year)
    assert shop.entries() == count - 1
    shop.journal.append([live("ann", "a", sent)])
    assert len(shop.history("ann", year)) == count
