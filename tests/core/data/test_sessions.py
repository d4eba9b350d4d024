from datetime import UTC, datetime

import polars as pl

from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.spec import Spec

COLUMNS = {"path": "-", "user": "u", "item": "i", "time": "t"}


def sessions_of(rows, limit=10, **keys):
    """Each session as (hour, items chosen, history), from rows of (user, item, hour, session)."""
    spec = Spec(name="test", events=COLUMNS | keys)
    events = pl.DataFrame(
        [
            (user, item, datetime(2024, 1, 1, hour, tzinfo=UTC), order)
            for user, item, hour, order in rows
        ],
        schema=["user", "item", "time", "session"],
        orient="row",
    )
    market = Market(spec, Dataset.of(spec, events))
    sessions, history = market.sessions, market.sessions.history(market.log, limit)

    def names(rows, offsets, n):
        return "".join(market.catalogue.ids.gather(rows[offsets[n] : offsets[n + 1]]))

    return [
        (
            sessions.requests.time[n] // 3_600_000_000 % 24,
            names(market.log.item[sessions.events], sessions.offsets, n),
            names(history.item, history.offsets, n),
        )
        for n in range(len(sessions))
    ]


def test_a_session_is_one_user_at_one_time_and_sees_only_earlier_events():
    rows = [("x", "a", 1, None), ("x", "b", 2, None), ("x", "c", 2, None), ("y", "a", 3, None)]
    rows.append(("x", "d", 4, None))
    assert sessions_of(rows) == [(1, "a", ""), (2, "bc", "a"), (3, "a", ""), (4, "d", "cba")]
    assert sessions_of(rows, limit=2)[-1] == (4, "d", "cb")


def test_a_named_session_starts_at_its_first_event():
    rows = [("x", "a", 1, "one"), ("x", "b", 2, "two"), ("x", "c", 5, "two"), ("x", "d", 3, None)]
    assert sessions_of(rows, session="s") == [(1, "a", ""), (2, "bc", "a"), (3, "d", "ba")]


def test_two_users_who_share_a_session_id_stay_apart():
    rows = [("x", "a", 1, "1"), ("y", "b", 2, "1")]
    assert sessions_of(rows, session="s") == [(1, "a", ""), (2, "b", "")]
