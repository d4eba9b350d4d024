from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from twotower_core.data.clock import (
    DAY,
    local_minutes,
    minute_of_week,
    start_of_day,
    to_datetime,
    to_micros,
    zones_at,
)

TIMES = st.integers(0, to_micros(datetime(2090, 1, 1, tzinfo=UTC))).map(to_datetime)
ZONES = ["UTC", "America/St_Johns", "Australia/Lord_Howe", "Europe/London", "Asia/Kathmandu"]


@given(TIMES, st.sampled_from(ZONES))
def test_minute_of_week_agrees_with_the_standard_library(time, zone):
    local = time.astimezone(ZoneInfo(zone))
    expected = local.weekday() * 1440 + local.hour * 60 + local.minute
    assert minute_of_week(np.array([to_micros(time)]), zone) == expected


def test_the_clocks_change_at_the_exact_instant():
    change = to_micros(datetime(2024, 3, 10, 7, tzinfo=UTC))
    minutes = minute_of_week(np.array([change - 1, change]), "America/New_York") % 1440
    assert minutes.tolist() == [119, 180]


def test_local_time_comes_from_the_place_or_else_the_default():
    monday = np.full(3, to_micros(datetime(2024, 1, 1, 12, tzinfo=UTC)))
    zones = zones_at(np.array([35.7, np.nan, 40.7]), np.array([139.7, np.nan, -74]), "Asia/Muscat")
    assert (local_minutes(monday, *zones) // 60).tolist() == [21, 16, 7]


@given(
    st.sampled_from(["2024-03-10", "2024-04-07", "2024-11-03"]),
    st.integers(-2 * DAY, 2 * DAY),
    st.sampled_from(["UTC", "America/New_York", "Australia/Adelaide"]),
)
def test_a_day_starts_at_local_midnight_whatever_the_clocks_do(date, offset, zone):
    time = to_micros(datetime.fromisoformat(f"{date}T00:00Z")) + offset
    local = to_datetime(time).astimezone(ZoneInfo(zone))
    midnight = local.replace(hour=0, minute=0, second=0, microsecond=0)
    assert start_of_day(np.array([time]), zone)[0] == to_micros(midnight)
