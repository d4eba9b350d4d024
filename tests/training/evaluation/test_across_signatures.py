from dataclasses import replace

import numpy as np
import polars as pl

from tests.training.evaluation.markets import day, market_of
from twotower_core.data.market import Market
from twotower_training.evaluation.across_signatures import inputs_of, why_incomparable
from twotower_training.evaluation.splitting import default_split, held_out


def test_another_reading_of_the_same_tables_gives_the_same_inputs(market):
    sessions = held_out(market, default_split(market))
    columns, history = inputs_of(sessions, market, Market(market.spec, replace(market.dataset)), 20)
    assert pl.DataFrame(columns).equals(
        pl.DataFrame(dict(sessions.requests.columns)).select(*columns)
    )
    np.testing.assert_equal(vars(history), vars(sessions.history(market.log, 20)))


def test_a_release_sees_only_its_own_kinds_and_nothing_of_the_session():
    orders = [("bob", "a", 1), ("bob", "b", 5), ("bob", "c", 6)]
    with_clicks = market_of([*orders, ("ann", "a", 2), ("ann", "b", 4), ("bob", "c", 3)])
    sessions = held_out(with_clicks, day(4))
    _, history = inputs_of(sessions, with_clicks, market_of(orders), 10)
    assert np.diff(history.offsets).tolist() == [0, 1, 2]
    assert history.time.tolist() == [day(1), day(5), day(1)]


def test_models_that_see_other_times_or_places_cannot_be_compared():
    events = [("ann", "a", 1)]
    market = market_of(events)
    assert why_incomparable(market, market_of(events, timezone="Asia/Muscat")) is None
    assert "zones" in why_incomparable(
        market, market_of([("ann", "a", 0.9)], timezone="Asia/Muscat")
    )
    located = market_of(
        [("ann", "a", 1, {"lat": 1.0, "lon": 1.0})], keys={"location": {"lat": "y", "lon": "x"}}
    )
    assert "`events.location`" in why_incomparable(market, located)
