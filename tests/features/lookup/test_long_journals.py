"""A read of a journal's newest page gives what a read of all of it would."""

import random

import numpy as np
import pytest

from tests.features.shop import START, at, live, shop_spec
from twotower_core.data.clock import to_micros
from twotower_features.lookup import long_journals, users
from twotower_features.online.patience import WouldBlockError, without_blocking

DAY = 86_400
# Times of 14 and 15 digits, which as text sort above, among and below those of today.
LONG_AGO = [micros / 1e6 - START.timestamp() for micros in (9e14, 4e13, 1735689607e5, 1.1e14)]


@pytest.fixture
def decoded(monkeypatch):
    """The number of entries in each part of a journal that is parsed."""
    counts, parse = [], users.parse_entries

    def counting(members):
        counts.append(len(entries := parse(members)))
        return entries

    for module in (users, long_journals):
        monkeypatch.setattr(module, "parse_entries", counting)
    return counts


@pytest.mark.slow
@pytest.mark.parametrize(("unit", "limit"), [(1, 1), (1, 4), (60, 3), (DAY, 3)])
def test_any_sequence_of_changes_reads_as_with_whole_journals(shop, monkeypatch, unit, limit):
    draw, shop = random.Random(unit + limit), shop.under(history=limit)
    sent, exported, now = [], set(), 1

    def event():
        time = unit * (now - draw.choice([0, 0, 0, 1, draw.randrange(now)]) + draw.randrange(4) / 4)
        time = draw.choice(LONG_AGO) if draw.random() < 0.03 else time
        user, item = draw.choice(["ann", "ann", "bob"]), draw.choice("aaabbcdefz")
        return user, item, time, draw.choice(["click", "order"])

    def send(call, events):
        call([live(user, item, time, kind=kind) for user, item, time, kind in events])

    def read(page, times, seen):
        monkeypatch.setattr(users, "page_size", lambda _: page)
        ids, signature = ["ann", "bob", "ann", "nobody"], shop._signature()
        trial = [live("ann", "f", unit * (now - 2))]
        found = shop.store.read(ids, times, shop.catalogue, signature, seen=seen, trial=trial)
        return vars(found.history), found.seen

    shop.materialize([], 10**8)
    for step in range(120):
        now += draw.randrange(2)
        if step % 40 == 39:
            chosen = draw.sample(sent, 15)
            exported |= {(u, i, t // unit * unit, k) for u, i, t, k in chosen if t > 0 and i != "z"}
            shop.materialize(exported, 10**8)
        elif step % 4 == 3:
            pool = draw.choice([sent[-4:], sent, [*exported, event()]])
            send(shop.journal.retract, draw.choices(pool, k=2))
        else:
            sent += [event(), event()]
            send(shop.journal.append, sent[-2:])
        moments = (now + 1, now + 1, draw.randrange(now), now)
        times = np.array([to_micros(at(unit * moment)) for moment in moments])
        for seen in (False, True):
            np.testing.assert_equal(read(limit + 4, times, seen), read(10**6, times, seen))


def test_a_long_journal_is_decoded_only_where_a_page_will_not_do_and_then_once(shop, decoded):
    shop = shop.under(history=2)
    page = long_journals.page_size(shop_spec(history=2).signature)
    shop.materialize([])
    shop.journal.append([live("ann", "a", 0), *(live("ann", "b", n) for n in range(1, 300))])
    with without_blocking():
        assert shop.history("ann") == [("b", 299), ("b", 298)]
        with pytest.raises(WouldBlockError):
            shop.seen("ann")
    assert set(decoded) == {page}

    assert shop.seen("ann") == "ab"
    shop.journal.append([live("ann", "c", 300)])
    assert (shop.seen("ann"), shop.history("ann", time=1)) == ("abc", [("b", 1), ("a", 0)])
    assert [count for count in decoded if count != page] == [300]


def test_a_late_event_shows_though_settling_has_removed_just_as_many(shop):
    shop = shop.under(history=2)
    shop.materialize([])
    shop.journal.append([live("ann", "a", n) for n in range(2, 50)])
    assert shop.seen("ann") == "a"
    shop.materialize([("ann", "a", 2)])
    shop.journal.append([live("ann", "b", 1)])
    assert shop.seen("ann") == "ab"


def test_the_journals_that_are_kept_are_bounded(shop, decoded, monkeypatch):
    monkeypatch.setattr(long_journals, "_MOST_KEPT", 500)  # Two of these.
    shop = shop.under(history=2)
    shop.materialize([])
    shop.journal.append([live(user, "a", n) for user in "xyz" for n in range(50)])
    for user, decodings in zip("xyxzxy", [1, 2, 2, 3, 3, 4], strict=True):
        assert (shop.seen(user), decoded.count(50)) == ("a", decodings)


def test_a_retraction_just_beyond_the_page_still_counts(shop):
    shop = shop.under(history=1)
    page = long_journals.page_size(shop.spec.signature)
    shop.materialize([])
    shop.journal.retract([live("ann", "b", 2)])
    shop.journal.append([live("ann", "a", 1)])
    shop.journal.append([live("ann", "b", 2.5 + n / 100) for n in range(page)])
    assert shop.history("ann") == [("a", 1)]


def test_live_events_that_are_one_row_of_the_tables_fill_one_place(shop):
    shop = shop.under(history=2)
    shop.materialize([("ann", "a", DAY)])
    shop.journal.append([live("ann", "b", DAY + 1), live("ann", "c", DAY + 1)])
    shop.journal.append([live("ann", "a", DAY + n) for n in range(2, 50)])
    assert shop.history("ann") == [("c", DAY + 1), ("b", DAY + 1)]


def test_ids_order_the_events_of_one_time_beyond_the_page(shop):
    shop = shop.under(history=1)
    shop.materialize([])
    shop.journal.append([live("ann", item, n) for item in "abc" for n in range(20)])
    assert shop.history("ann", time=3) == [("c", 3)]
