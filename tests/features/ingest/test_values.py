"""Ids, times, numbers and places have the right value, or the message names what settles them."""

import time
import uuid
from datetime import UTC, date, datetime

import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.features.ingest.exports import PLACE, orders, read, read_dataset, spec_in, write
from twotower_core.errors import InputError
from twotower_features.ingest.values import cells
from twotower_features.ingest.values.times import to_times

NEW_YORK = "America/New_York"
MOMENT = datetime(2024, 3, 25, 23, 5, tzinfo=UTC)  # 19:05 in New York.


def test_ids_come_back_as_written(tmp_path):
    ids = ["007", "1.10", "1.1", "1e5", "7", "9223372036854775806", "9223372036854775807", "NA"]
    write(tmp_path, orders=orders(user=ids, item=ids))
    dataset = read(tmp_path).dataset
    assert dataset.events["user"].to_list() == dataset.items["id"].to_list() == sorted(ids)


def test_uuids_come_back_in_their_usual_form(tmp_path):
    user = uuid.UUID(int=2**100 + 5)
    frame = pd.DataFrame({"user": [user], "item": b"a", "time": MOMENT})
    frame.to_parquet(tmp_path / "orders.parquet")
    for frames in ({}, {"orders.parquet": frame}):
        reading = read_dataset(spec_in(tmp_path, {"path": "orders.parquet"}), frames=frames)
        assert reading.dataset.events.select("user", "item").rows() == [(str(user), "a")]


def test_categories_that_look_alike_are_named(tmp_path):
    write(tmp_path, orders=orders(platform=["ios", "web", "iOS", ""]))
    reading = read(tmp_path, {"features": {"platform": "category"}})
    assert reading.dataset.events["context.platform"].to_list() == ["ios", "web", "iOS", None]
    assert "both `iOS` and `ios`" in reading.summary.warnings[0]


def test_a_float_export_matches_the_catalogue(tmp_path):
    write(tmp_path, orders=orders(item=["17850.0", "17850", "007"]), stores="id\n17850\n007\n")
    assert read(tmp_path, items={}).dataset.events["item"].to_list() == ["17850", "17850", "007"]


def test_ids_that_lost_digits_are_refused(tmp_path):
    write(tmp_path, orders=orders(user=["5", "1.23457E+18"]))
    with pytest.raises(InputError, match=r"row 3: `user` is .private., an id that lost digits"):
        read(tmp_path)
    frame = pl.DataFrame({"user": [2.0**60], "item": "a", "time": MOMENT})
    with pytest.raises(InputError, match="an id that lost digits"):
        read_dataset(spec_in(tmp_path), frames={"orders.csv": frame})


def test_ids_that_lost_their_zeros_are_explained(tmp_path):
    write(tmp_path, orders=orders(item=["7", "8"]), stores="id\n006\n007\n008\n")
    with pytest.raises(InputError, match=r"`item` is `7`. The catalogue has `007`.*leading zeros"):
        read(tmp_path, items={})


@pytest.mark.parametrize(
    "written",
    [
        "2024-03-25 19:05:00",
        "2024-03-25T19:05",
        "2024-03-25T23:05:00.000Z",
        "2024-03-26T04:35:00+05:30",
        "2024-03-25 23:05:00+00",
        "2024-03-25 16:05 -0700",
        "2024-03-25 23:05:00 UTC",
        "2024-03-25 19:05:00 -0400 EDT",
        "2024/3/25 19:05",
        "25/03/2024 19:05",
        "25.03.2024, 19:05:00",
        "3/25/24 7:05 PM",
        "25-Mar-24 19:05",
        "Monday, March 25th, 2024 at 7:05 p.m.",
        "Mon, 25 Mar 2024 23:05:00 GMT",
        "Mon Mar 25 23:05:00 +0000 2024",
        "20240325T230500Z",
        "20240325190500",
        "1711407900",
        "1711407900000.0",
        1711407900,
        1711407900.0,
        1711407900000,
        1711407900000000000,
        45376.795138889,
        datetime(2024, 3, 25, 19, 5),  # noqa: DTZ001
    ],
)
def test_spellings_of_one_moment(written):
    assert to_times(pl.Series([written, None]), NEW_YORK).to_list() == [MOMENT, None]


@pytest.mark.parametrize("written", ["2024-03-25", "25 March 2024", 20240325, date(2024, 3, 25)])
def test_a_date_is_its_local_midnight(written):
    assert to_times(pl.Series([written]), NEW_YORK)[0] == datetime(2024, 3, 25, 4, tzinfo=UTC)


@pytest.mark.parametrize("written", ["soon", "2024-02-30", "2024-03-25 25:00", "19:05", "1e300"])
def test_what_is_no_time_is_null(written):
    assert to_times(pl.Series([written]), NEW_YORK)[0] is None


def test_offsets_may_be_mixed():
    written = ["2024-03-25T23:05:00Z", "2024-03-26 00:05:00+01:00", "2024-03-25 19:05:00"]
    assert to_times(pl.Series(written), NEW_YORK).to_list() == [MOMENT] * 3


@given(
    st.lists(st.datetimes(datetime(1980, 1, 1), datetime(2060, 1, 1)), max_size=5),  # noqa: DTZ001
    st.sampled_from(["%d/%m/%Y %H:%M:%S", "%m/%d/%y %I:%M:%S %p", "%b %d, %Y %T", "%FT%T"]),
)
def test_any_column_of_one_spelling_round_trips(times, pattern):
    times = [MOMENT, *(each.replace(microsecond=0, tzinfo=UTC) for each in times)]
    assert to_times(pl.Series([each.strftime(pattern) for each in times]), "UTC").to_list() == times


@pytest.mark.parametrize(("other", "month"), [("13/4/2012", 4), ("4/13/2012", 3)])
def test_one_row_settles_day_and_month_for_the_column(tmp_path, other, month):
    write(tmp_path, orders=orders(time=["3/4/2012", other]))
    assert read(tmp_path).dataset.events["time"][0].month == month


@pytest.mark.parametrize(
    ("times", "pattern", "day"),
    [
        (["3/4/2012", "5/4/2012 10:30"], "%d/%m/%Y %H:%M", date(2012, 4, 3)),
        (["3/4/2012", "13/4/2012", "4/13/2012", "1/1/2012"], "%m/%d/%Y", date(2012, 3, 4)),
        (["24-03-04"], "%y-%m-%d", date(2024, 3, 4)),
    ],
)
def test_unsettled_dates_need_a_time_format(tmp_path, times, pattern, day):
    write(tmp_path, orders=orders(time=times))
    with pytest.raises(InputError, match=r"orders.csv row \d: `time` is .*`events.time_format`"):
        read(tmp_path)
    assert read(tmp_path, {"time_format": pattern}).dataset.events["time"][0].date() == day


def test_a_date_and_a_time_of_day_in_two_columns(tmp_path):
    write(
        tmp_path,
        orders=orders(day=["25/03/2024", "2024-03-25 00:00:00"], time=["7:05 pm", "19:05"]),
    )
    with pytest.raises(InputError, match=r"`events.date`"):
        read(tmp_path)
    reading = read(tmp_path, {"date": "day"}, timezone=NEW_YORK)
    assert reading.dataset.events["time"].to_list() == [MOMENT, MOMENT]


def test_a_zones_abbreviation_needs_a_time_format():
    written = pl.Series(["2024-03-25 19:05 EDT"])
    assert to_times(written, NEW_YORK)[0] is None
    assert to_times(written, NEW_YORK, "%Y-%m-%d %H:%M %Z")[0] == MOMENT


def test_times_in_a_gap_or_an_overlap_of_daylight_saving():
    times = to_times(pl.Series(["2024-03-10 02:30:00", "2024-11-03 01:30:00"]), NEW_YORK)
    assert times.dt.strftime("%m-%d %H:%M").to_list() == ["03-10 07:30", "11-03 05:30"]


def test_the_machines_zone_changes_nothing(tmp_path, monkeypatch):
    write(tmp_path, orders=orders(time=["2024-03-25 19:05:00", "2024-03-25 18:00:00"]))
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "Asia/Tokyo")
        time.tzset()
        reading = read(tmp_path, {"where": "time > '2024-03-25 19:00'"}, timezone=NEW_YORK)
    time.tzset()
    assert reading.dataset.events["time"].to_list() == [MOMENT]


@pytest.mark.parametrize(
    ("written", "numbers"),
    [
        (["1,234.5", "1,234", "1e3"], [1234.5, 1234, 1000]),
        (["12,5", "1.234", "1 234 567,5 €"], [12.5, 1234, 1234567.5]),
        (["$5", "(2.5)", "3-", "\u22124", "15%"], [5, -2.5, -3, -4, 15]),
        (["0,125", "1,500"], [0.125, 1.5]),
        (["1", "NaN", "inf", "n/a", "5 kg"], [1, None, None, None, None]),
    ],
)
def test_numbers(written, numbers):
    assert cells.to_numbers(pl.Series(written)).to_list() == numbers


def test_an_unsettled_comma_needs_the_decimal_mark(tmp_path):
    write(tmp_path, orders=orders(total=["1,234", "5"]))
    with pytest.raises(InputError, match=r"row 2: `total` is `1,234`.*`events.decimal`"):
        read(tmp_path, {"value": "total"})
    for mark, value in ((",", 1.234), (".", 1234)):
        assert (
            read(tmp_path, {"value": "total", "decimal": mark}).dataset.events["value"][0] == value
        )


def test_markers_of_missing_values(tmp_path):
    write(tmp_path, orders=orders(total=["?", "?", "4"]))
    with pytest.raises(InputError, match=r"`\?`, which is not a number.*`events.missing`"):
        read(tmp_path, {"value": "total"})
    reading = read(tmp_path, {"value": "total", "missing": "?"})
    assert reading.dataset.events["value"].to_list() == [None, None, 4]
    assert not reading.summary.warnings


def test_one_unreadable_cell_keeps_its_row(tmp_path):
    write(tmp_path, orders=orders(total=["#DIV/0!", "3", "4"]))
    reading = read(tmp_path, {"value": "total"})
    assert reading.dataset.events["value"].to_list() == [None, 3, 4]
    assert "row 2: `total` is `#DIV/0!`" in reading.summary.warnings[0]


@pytest.mark.parametrize(
    "written",
    ["a b,c", "a b | c|", "a b; c; a b", '["a b", "c"]', "['a b','c']", '{"a b",c}', ["a b", "c"]],
)
def test_tags(written):
    assert cells.to_tags(pl.Series([written, None])).to_list() == [["a b", "c"], None]


@pytest.mark.parametrize(
    "written",
    [
        r'["Caf\u00e9", "1"]',
        "[{'id': 7, 'name': 'Café'}, {'id': 8, 'name': 1}]",
        [{"name": "Café"}, {"name": "1"}],
        [["Café"], ["1"]],
        "[{id=7, name=Café}, {id=8, name=1}]",
    ],
)
def test_tags_held_as_escapes_or_records(written):
    assert cells.to_tags(pl.Series([written])).to_list() == [["Café", "1"]]


def test_records_with_no_name_are_not_tags():
    with pytest.raises(cells.CellError, match="Name the field that is the tag"):
        cells.to_tags(pl.Series(['[{"a": 1, "b": 2}]']))


@pytest.mark.parametrize("zero", ["0000-00-00 00:00:00", "0001-01-01T00:00:00Z"])
def test_one_zero_date_costs_only_its_row(tmp_path, zero):
    write(tmp_path, orders=orders(time=["2024-03-04 12:00:00"] * 3 + [zero]))
    summary = read(tmp_path).summary
    assert (summary.events, sum(summary.set_aside.values())) == (3, 1)


@pytest.mark.parametrize("zero", ["0000-00-00", "0", "1/1/0001 12:00:00 AM", "1969-12-31 19:00:00"])
def test_a_zero_date_delists_nothing(tmp_path, zero):
    write(tmp_path, orders=orders(item="a"), stores=f"id,until\na,{zero}\n")
    items = read(tmp_path, items={"listed": {"until": "until"}}).dataset.items
    assert items["listed_until"].to_list() == [None]


@pytest.mark.parametrize("pair", ["[-73.99, 40.75]", "POINT(-73.99 40.75)"])
def test_a_pair_is_longitude_and_latitude(tmp_path, pair):
    write(tmp_path, orders=orders(at=[pair], other=[pair]))
    events = read(tmp_path, {"location": {"lat": "at", "lon": "at"}}).dataset.events
    assert events.select("lat", "lon").row(0) == (40.75, -73.99)
    with pytest.raises(InputError, match="Name that column as both `lat` and `lon`"):
        read(tmp_path, {"location": {"lat": "at", "lon": "other"}})


def read_places(folder, places):
    lat, lon = zip(*places, strict=True)
    write(folder, orders=orders(lat=lat, lon=lon))
    return read(folder, {"location": PLACE})


@pytest.mark.parametrize(
    ("places", "message"),
    [
        ([(-122.4, 37.8), (-122.5, 37.7)], "outside -90..90.*Are `lat` and `lon` swapped"),
        ([(-73.99, 40.75), (-73.98, 40.73)], "Antarctica.*Are `lat` and `lon` swapped"),
        ([(-0.12, 51.5), (-0.1, 51.52)], "at sea.*Are `lat` and `lon` swapped"),
        ([(-0.59, 0.75), (-0.47, 0.74), (205.2, 44.2)], "not degrees"),
        ([(4511322, 585628), (4511399, 585700)], "not degrees"),
    ],
)
def test_wrong_coordinates_are_named(tmp_path, places, message):
    with pytest.raises(InputError, match=message):
        read_places(tmp_path, places)


@pytest.mark.parametrize(
    ("place", "warning"), [((0, 0), r"(0, 0) is read as an unknown"), ((205.2, 44), "not degrees")]
)
def test_a_stray_place_is_unknown(tmp_path, place, warning):
    reading = read_places(tmp_path, [place, (-16.8, 179.99), (51.48, 0)])
    assert reading.dataset.events["lon"].to_list() == [None, 179.99, 0]
    assert warning in reading.summary.warnings[0]
