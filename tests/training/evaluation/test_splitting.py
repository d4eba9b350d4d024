import pytest

from tests.training.evaluation.markets import day, market_of
from twotower_core.errors import InputError
from twotower_training.evaluation.splitting import default_split, held_out


def daily(count):
    return [(f"u{n % 7}", "a", n) for n in range(count)]


def test_the_newest_tenth_is_held_out_and_the_edge_is_on_one_side():
    market = market_of(daily(100))
    split = default_split(market)
    assert split == day(90)
    assert held_out(market, split).requests.time.tolist() == [day(n) for n in range(90, 100)]
    assert (market.log.time < split).sum() == 90


def test_stray_dates_do_not_move_the_split():
    strays = [("x", "a", -19_000), ("y", "a", 27_000)]
    assert default_split(market_of(daily(100) + strays)) == day(91)


def test_sessions_at_one_time_stay_together():
    dates_only = [
        (f"u{n}", "a", days) for days, size in enumerate([30, 65, 5]) for n in range(size)
    ]
    assert default_split(market_of(dates_only)) == day(2)
    late_rush = [(f"u{n}", "a", days) for days, size in enumerate([30, 70]) for n in range(size)]
    assert default_split(market_of(late_rush)) == day(1)


def test_a_session_that_straddles_the_split_is_not_scored():
    events = [
        ("early", "a", 4, {"session": "1"}),
        ("early", "b", 6, {"session": "1"}),
        ("late", "a", 5, {"session": "2"}),
        ("late", "b", 6, {"session": "2"}),
    ]
    market = market_of(events, keys={"session": "visit"})
    sessions = held_out(market, day(5))
    assert market.log.user_ids.gather(sessions.user).to_list() == ["late"]
    assert len(sessions.history(market.log, 10).item) == 0


def test_scored_sessions_are_spread_over_the_window():
    market = market_of(daily(100), evaluation={"sessions": 2})
    assert held_out(market, day(50)).requests.time.tolist() == [day(50), day(99)]
    assert len(held_out(market, day(100))) == 0


@pytest.mark.parametrize("events", [daily(12), [(f"u{n}", "a", 0) for n in range(100)]])
def test_too_little_data_is_bad_input(events):
    with pytest.raises(InputError, match="Too little data to split by time"):
        default_split(market_of(events))


def test_a_window_with_nothing_in_reach_is_bad_input():
    events = [(*event, {"lat": 10.0, "lon": 10.0}) for event in daily(100)]
    market = market_of(events, [{"id": "a", "lat": 11.0, "lon": 10.0, "radius_km": 5.0}])
    with pytest.raises(InputError, match=r"nothing to score.*radius_km"):
        default_split(market)
