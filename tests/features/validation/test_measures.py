"""The measures themselves, on random tables."""

from datetime import UTC, date, datetime, timedelta

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from twotower_features.ingest.values.codes import stable_hash
from twotower_features.store.tally import Tally
from twotower_features.validation.columns import ColumnSummary
from twotower_features.validation.lost_events import EventSummary, HistoryChange

START = datetime(2024, 1, 1, tzinfo=UTC)
SEEDS = st.integers(0, 1000)
FEW = settings(max_examples=12)


def random_log(seed, events):
    rng = np.random.default_rng(seed)
    log = pl.DataFrame({"user": rng.zipf(1.5, events) % 200, "item": rng.integers(50, size=events)})
    seconds = pl.Series(rng.integers(40 * 86_400, size=events))
    return log.cast(pl.String).with_columns(time=START + pl.duration(seconds=seconds))


def summary(log, erasures=0, since=date.max):
    draw = stable_hash(log["user"]) // 2**32
    rows = log.with_columns(state=pl.lit(0, pl.UInt8), draw=draw).sort("user", "time")
    last_seen = log.group_by("user").agg(pl.max("time"))["time"].dt.epoch("us")
    return EventSummary.of(Tally.of_events(rows), last_seen, log["time"].max(), erasures, 0, since)


def failures(before, now, erasures=0):
    change = HistoryChange(summary(before), summary(now, erasures, START.date()), rezoned=False)
    measures = [change.end(), change.size(), *change.overlap()]
    return [
        each.name
        for each in measures
        if each.value < (each.least or 0) or (each.most is not None and each.value > each.most)
    ]


@pytest.mark.slow
@FEW
@given(SEEDS, st.integers(100, 3000), st.integers(0, 10), st.sampled_from(["1", "2", "9"]))
def test_a_window_may_roll_and_lose_any_erased_user(seed, events, days, user):
    log, time = random_log(seed, events), pl.col("time") - START
    before = log.filter(time < timedelta(30))
    now = log.filter(time.is_between(timedelta(days), timedelta(30 + days)), pl.col("user") != user)
    assert failures(before, now, erasures=1) == []


@FEW
@given(SEEDS, st.integers(500, 3000), st.sampled_from(["user", "item"]))
def test_renumbered_ids_always_show(seed, events, column):
    log = random_log(seed, events)
    renumbered = log.with_columns(pl.col(column) + "0")
    assert failures(log, renumbered) == ["user and item ids have not been permuted or renumbered"]


def changes(before, now, kind):
    before, now = (
        ColumnSummary.of(pl.DataFrame({"x": each}).with_row_index("id"), "x", kind)
        for each in (before, now)
    )
    return [each.respect for each in before.changes_to(now, 0.5) if each.size > each.limit]


@FEW
@given(SEEDS, st.integers(1, 300), st.integers(1, 300))
def test_two_draws_of_any_size_from_one_source_agree(seed, before, now):
    rng = np.random.default_rng(seed)
    assert changes(rng.lognormal(0, 2, before), rng.lognormal(0, 2, now), "number") == []
    assert changes(*(rng.zipf(2, rows).astype(str) for rows in (before, now)), "category") == []


def test_a_few_users_values_leave_no_trace():
    table = pl.DataFrame({"id": range(4), "age": 41.0, "town": "Ely"})
    for column, kind in (("age", "number"), ("town", "category")):
        summary = ColumnSummary.of(table, column, kind)
        assert (summary.magnitude, summary.common) == (None, {})


def test_hashes_are_those_that_stored_profiles_hold():
    assert stable_hash(pl.Series(["a"])).to_list() == [13950350942979735504]
