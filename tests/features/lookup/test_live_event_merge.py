"""Any mix of tables, live events and retractions, against the rules stated one event at a time."""

import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.shop import Shop, at, live, shop_spec
from twotower_core.data.clock import to_micros
from twotower_core.settings import Settings
from twotower_features.online.layout import LAYOUT

USERS = ["ann", "bob"]
WEIGHTS = {"click": 0.25, "order": 1.0}


def events(seconds):
    event = st.tuples(*map(st.sampled_from, (USERS, "abc", seconds, list(WEIGHTS))))
    return st.lists(event, max_size=14)


exported, sent = events([1, 2, 3]), events([1, 1.5, 2, 3, 4.5])


def same(one, other):
    return one[:2] == other[:2] and one[3] == other[3] and abs(one[2] - other[2]) < 1


def expected(user, time, tables, appended, retracted):
    def standing(events):
        return {e for e in events if e[0] == user and not any(same(e, r) for r in retracted)}

    rows = {row for row in standing(tables) if row[2] < time}
    extra = {e for e in standing(appended) if e[2] <= time and not any(same(e, r) for r in rows)}
    history = sorted(((e[2], e[1], e[3]) for e in rows | extra), reverse=True)
    seen = {event[1] for event in standing(tables) | standing(appended)}
    return [(to_micros(at(t)), item, WEIGHTS[kind]) for t, item, kind in history], sorted(seen)


@pytest.mark.slow
@pytest.mark.usefixtures("unregistered")
@given(exported, sent, sent.map(lambda all: all[:3]), st.integers(1, 12), st.randoms())
def test_a_read_follows_the_rules(tables, appended, retracted, limit, random):
    with tempfile.TemporaryDirectory() as home:
        shop = Shop(Settings(home=Path(home)))
        shop.materialize(set(tables))
        shop.database.delete_note(LAYOUT)  # The whole history then serves any limit.
        calls = [(shop.journal.append, appended), (shop.journal.retract, retracted)]
        for call, batch in random.sample(calls * 2, 4):
            call([live(user, item, time, kind=kind) for user, item, time, kind in batch])

        requests = [(user, time) for user in [*USERS, "nobody"] for time in (2, 5)]
        times = np.array([to_micros(at(time)) for _, time in requests])
        ids, release = [user for user, _ in requests], shop_spec(history=limit).signature
        users = shop.store.read(ids, times, shop.catalogue, release, seen=True)

    history, (offsets, seen), names = users.history, users.seen, shop.catalogue.ids.to_numpy()
    for n, (user, time) in enumerate(requests):
        own = slice(*history.offsets[n : n + 2])
        found = zip(history.time[own], names[history.item[own]], history.weight[own], strict=True)
        wanted, wanted_seen = expected(user, time, tables, appended, retracted)
        assert list(found) == wanted[:limit]
        assert sorted(names[seen[offsets[n] : offsets[n + 1]]]) == wanted_seen
