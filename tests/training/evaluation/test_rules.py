import numpy as np
from hypothesis import given

from tests.training.evaluation.markets import day, ids, market_of
from tests.worlds import allowed, items_frame, worlds
from twotower_training.evaluation.baselines.rules import Rules
from twotower_training.evaluation.ground_truth import GroundTruth
from twotower_training.evaluation.results import ITEM_KNN, PER_SHELF, POPULAR, REORDER
from twotower_training.evaluation.splitting import held_out


def feeds_from(market, split):
    feeds = Rules(market, day(split))(held_out(market, day(split)))
    return {name: ids(market, each) for name, each in feeds.items()}


def sold(item, count, **columns):
    return [(f"u{n}", item, 0, columns) for n in range(count)]


def test_popular_nearby_trades_sales_for_distance_and_ignores_the_future():
    here = {"lat": 0.0, "lon": 0.0}
    items = [
        {"id": name, "lat": km / 111.2, "lon": 0.0, "radius_km": 10.0}
        for name, km in {"hit": 2, "next door": 0, "flop": 2, "far hit": 20}.items()
    ]
    later = [(f"u{n}", "flop", 5, here) for n in range(30)]
    market = market_of(sold("hit", 9) + sold("far hit", 50) + later, items)
    assert feeds_from(market, 5)[POPULAR][0] == ["next door", "hit", "flop"]


def test_reorder_puts_own_items_first_by_decayed_count():
    own = [("me", "old", 1), ("me", "old", 2), ("me", "fresh", 300)]
    own += [("me", "usual", 280), ("me", "usual", 290)]
    market = market_of([*sold("hit", 9), *own, ("me", "answer", 301), ("me", "hit", 302)])
    first, second = feeds_from(market, 301)[REORDER]
    assert first == ["usual", "fresh", "old", "hit", "answer"]
    assert second == ["usual", "answer", "fresh", "old", "hit"]


def test_each_shelf_has_one_order_by_its_own_sales():
    items = [{"id": name, "groups": ["north", "south"]} for name in ("bread", "milk", "tea")]
    items.append({"id": "fish", "groups": ["south"]})
    past = sold("milk", 2, group="north") + sold("tea", 9, group="south")
    later = [("x", "tea", 1, {"group": "north"}), ("y", "tea", 2, {"group": "south"})]
    market = market_of(past + later, items, keys={"group": "shop"})
    assert feeds_from(market, 1)[PER_SHELF] == [
        ["milk", "tea", "bread"],
        ["tea", "milk", "bread", "fish"],
    ]


@given(worlds())
def test_candidates_and_answers_follow_the_plain_statement_of_reach(world):
    items, asks = world
    asks = [type(ask)(ask.time, ask.lat, ask.lon, group=ask.group) for ask in asks]
    events = [
        (
            str(number),
            item.id,
            0,
            {"time": ask.time, "lat": ask.lat, "lon": ask.lon, "group": ask.group},
        )
        for number, ask in enumerate(asks)
        for item in items
    ]
    market = market_of(events, items_frame(items).to_dicts(), keys={"group": "shelf"})
    sessions = market.sessions
    expected = [allowed(items, asks[int(user)]) for user in market.log.user_ids[sessions.user]]

    answers = GroundTruth.of(market, sessions)
    chosen = [answers.item[answers.session == at] for at in np.arange(len(sessions))]
    assert [set(market.catalogue.ids.gather(rows)) for rows in chosen] == expected
    for feeds in Rules(market, day(0))(sessions).values():
        assert [set(feed) for feed in ids(market, feeds)] == expected


def test_item_knn_offers_what_went_with_the_users_items_where_nobody_repeats():
    pairs = [(f"fan {n}", item, 1) for n in range(3) for item in ("tent", "stove")]
    crowd = [(f"buyer {n}", "milk", 1) for n in range(9)]
    market = market_of([*pairs, *crowd, ("new", "tent", 2), ("new", "stove", 5)])
    feeds = Rules(market, day(4))(held_out(market, day(4)))
    assert ids(market, feeds[ITEM_KNN]) == [["stove", "milk", "tent"]]
    assert ids(market, feeds[REORDER]) == [["tent", "milk", "stove"]]
