import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.training.evaluation.markets import market_of
from twotower_core.data.user_limits import MOMENTS_A_DAY, REPEATS_A_DAY, fair_share

MINUTE = 1 / 1440


def test_a_users_repeats_and_moments_count_up_to_a_limit_each_day():
    repeats = [("ann", "a", day + n * MINUTE) for day in (0, 1) for n in range(5)]
    moments = [("bot", f"item {n}", n * MINUTE) for n in range(MOMENTS_A_DAY + 7)]
    basket = [("cat", f"item {n}", 0) for n in range(300)]
    market = market_of(repeats + moments + basket)
    each_day = [True] * REPEATS_A_DAY + [False] * (5 - REPEATS_A_DAY)
    expected = each_day * 2 + [True] * MOMENTS_A_DAY + [False] * 7 + [True] * 300
    assert market.counted.tolist() == expected
    assert len(market.counted_sessions) == 2 * REPEATS_A_DAY + MOMENTS_A_DAY + 1


def test_clicks_do_not_use_up_the_limit_of_orders():
    kinds = {"kind": {"column": "kind", "weights": {"click": 0.2, "order": 1}}}
    events = [("ann", "a", n * MINUTE, {"kind": "click" if n < 9 else "order"}) for n in range(10)]
    assert market_of(events, keys=kinds).counted[-2:].tolist() == [False, True]


@given(st.integers(0, 2**32), st.integers(50, 500), st.integers(200, 20_000))
def test_an_outlier_is_thinned_and_ordinary_users_are_not(seed, people, bot_sessions):
    rng = np.random.default_rng(seed)
    users = rng.permutation(
        np.repeat(np.arange(people + 1), [*rng.integers(2, 6, people), bot_sessions])
    )
    kept = users[fair_share(users)]
    assert kept[kept != people].tolist() == users[users != people].tolist()
    assert 10 <= (kept == people).sum() <= max(25, 0.02 * len(kept))


def test_a_few_equally_busy_users_keep_all_their_sessions():
    assert len(fair_share(np.repeat([0, 1, 2], [900, 1000, 1100]))) == 3000
    assert len(fair_share(np.zeros(0, np.int64))) == 0
