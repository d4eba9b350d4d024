import numpy as np
import pytest

from tests.training.evaluation.markets import day, market_of
from twotower_core.model.popularity import COUNTS, HALF_LIVES_DAYS, Popularity, waves

EVENTS = [("ann", "a", 0.5), ("ann", "a", 3.5), ("bob", "a", 3.5), ("bob", "b", 4.25)]
MARKET = market_of(EVENTS, [{"id": name} for name in "abc"])


def test_only_completed_days_count():
    ever = Popularity.of(MARKET, day(5)).columns[:, HALF_LIVES_DAYS.index(np.inf)]
    assert np.expm1(ever) == pytest.approx([3, 1, 0])
    assert not Popularity.of(MARKET, day(4.9)).columns[1:].any()


def test_counts_fade_and_first_events_are_counted_apart():
    events, firsts = np.expm1(Popularity.of(MARKET, day(4)).columns[0, :COUNTS]).reshape(2, -1)
    faded = 0.5 ** (3 / np.array(HALF_LIVES_DAYS))
    assert events == pytest.approx(2 + faded)
    assert firsts == pytest.approx(1 + faded)


def test_a_log_that_has_stopped_keeps_its_trends():
    assert (Popularity.of(MARKET, day(5)).columns == Popularity.of(MARKET, day(900)).columns).all()


def test_an_items_rhythm_peaks_at_its_usual_hour():
    hours = np.array([day(10 + hour / 24) for hour in range(24)])
    rhythm = Popularity.of(MARKET, day(5)).columns[0, COUNTS:]
    assert (waves(hours) @ rhythm).argmax() == 12


def test_one_pass_gives_what_separate_ones_give(tmp_path):
    times = [day(0), day(2), day(2.5), day(4), day(9)]
    for time, popularity in zip(times, Popularity.over_time(MARKET, times), strict=True):
        popularity.save(tmp_path)
        assert Popularity.load(tmp_path).columns == pytest.approx(
            Popularity.of(MARKET, time).columns
        )
