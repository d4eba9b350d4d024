import numpy as np
import polars as pl
import pytest

from twotower_training.evaluation.bootstrap import intervals, paired_interval


def width(interval):
    return interval.high - interval.low


@pytest.mark.parametrize(("confidence", "z"), [(0.95, 1.96), (0.999, 3.29)])
def test_independent_sessions_give_the_textbook_interval(confidence, z):
    values = np.random.default_rng(0).random((900, 1))
    (interval,) = intervals(np.arange(900), values, confidence)
    assert interval.mean == pytest.approx(values.mean())
    assert width(interval) == pytest.approx(2 * z * values.std() / 30, rel=0.1)


def test_more_sessions_of_the_same_users_add_no_certainty():
    values = np.random.default_rng(0).random((50, 1))
    (once,) = intervals(np.arange(50), values, 0.95)
    (often,) = intervals(np.repeat(np.arange(50), 40), np.repeat(values, 40, axis=0), 0.95)
    assert width(often) == pytest.approx(width(once))


def test_pairing_finds_a_small_steady_lead():
    b = np.random.default_rng(0).random(100)
    users = pl.Series([f"user {n}" for n in range(100)])
    lead = paired_interval(users, pl.Series(b + 0.01), pl.Series(b), 0.95)
    assert (lead.low, lead.mean, lead.high) == pytest.approx((0.01, 0.01, 0.01))
