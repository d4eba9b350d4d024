"""No row disappears silently."""

from datetime import UTC, datetime

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tests.features.ingest.exports import orders, read, read_dataset, spec_in, write
from twotower_core.data.dataset import EVENT_KEY, Dataset
from twotower_core.errors import InputError
from twotower_core.runtime.storage import Storage

MESSY = """
    Orders of March

    user,item,time,note
    u1,a,2024-03-04 12:00:00,"two
    lines"
    u1,b,2024-03-04 12:00:00,same order
    u1,a,2024-03-04 12:00:00,exported twice

    ,a,2024-03-05 12:00:00,guest
    u2,,2024-03-05 12:00:00,
    u2,=cmd(),2024-03-05 12:00:00,
    u2,a,,
    u2,a,yesterday,
    u2,a,1970-01-01 00:00:00,
    u2,a,2099-01-01 00:00:00,
    u2,a,2024-03-06 12:00:00,rice,beans
    ,,,only a note
    user,item,time,note
    u3,b,2024-03-07 12:00:00,
    Total,,,
"""


def test_rows_are_counted_by_reason_and_written_with_their_origin(tmp_path):
    write(tmp_path, orders=MESSY, stores="id\na\nb\n")
    spec = spec_in(tmp_path, {"max_set_aside": 1}, {})
    reading = read_dataset(spec, set_aside_to=Storage(str(tmp_path)))

    assert reading.dataset.events.select("user", "item").rows() == [
        ("u1", "a"),
        ("u1", "b"),
        ("u3", "b"),
    ]
    assert (reading.summary.first_event.day, reading.summary.last_event.day) == (4, 7)
    aside = pl.read_csv(tmp_path / "set-aside.csv").sort("row")
    assert aside.select("row", "reason").rows() == [
        (6, "with a duplicate of an earlier event"),
        (8, "with no user"),
        (9, "with no item"),
        (10, "with an item that is not in the catalogue"),
        (11, "with no time"),
        (12, "with an unreadable time"),
        (13, "with a time before 1980"),
        (14, "with a time in the future"),
        (15, "with more cells than the header"),
        (16, "with no time"),
        (17, "with totals or a repeated header"),
        (19, "with totals or a repeated header"),
    ]
    assert set(aside["file"]) == {"orders.csv"}
    assert aside["item"][3] == "'=cmd()"
    assert reading.summary.set_aside == {
        f"events: {why}": rows for why, rows in aside["reason"].value_counts().rows()
    }


def test_past_the_stated_share_reading_stops_and_still_writes_the_rows(tmp_path):
    write(tmp_path, orders=orders(user=["", "", "a", "b", "c"]))
    with pytest.raises(InputError, match=r"2 of 5 rows.*30%.*`events.max_set_aside`.*aside.csv"):
        read_dataset(spec_in(tmp_path), set_aside_to=Storage(str(tmp_path)))
    assert pl.read_csv(tmp_path / "set-aside.csv")["row"].to_list() == [2, 3]
    assert read(tmp_path, {"max_set_aside": 0.4}).summary.events == 3
    assert read(tmp_path, {"where": '"user" IS NOT NULL'}).summary.events == 3


def test_an_event_on_the_cutoff_is_after_it(tmp_path):
    write(
        tmp_path,
        orders=orders(time=["2024-03-04 11:59:59.999999", "2024-03-04 12:00:00"], item="ab"),
    )
    cutoff = datetime(2024, 3, 4, 12, tzinfo=UTC)
    summary = read_dataset(spec_in(tmp_path), cutoff=cutoff).summary
    assert (summary.events, summary.items, summary.set_aside) == (1, 1, {})
    with pytest.raises(InputError, match="no events before 2023"):
        read_dataset(spec_in(tmp_path), cutoff=cutoff.replace(year=2023))


@pytest.mark.parametrize(
    ("time", "message"), [("", "Events need times"), ("17", "Events need dates")]
)
def test_events_without_times_are_refused(tmp_path, time, message):
    write(tmp_path, orders=orders(time=[time, time]))
    with pytest.raises(InputError, match=message):
        read(tmp_path)


def test_the_last_row_of_a_catalogue_id_counts(tmp_path):
    stores = "id,name\na,Old\nb,Bee\nb,Bee\na,New\nc,\nd,Dee\n"
    write(tmp_path, orders=orders(item="a"), stores=stores)
    reading = read(tmp_path, items={"label": "name"})
    assert reading.dataset.items["label"].to_list() == ["New", "Bee", None, "Dee"]
    assert reading.summary.set_aside == {
        "items: with a duplicate of another row": 1,
        "items: with a duplicate id": 1,
    }


def test_kinds(tmp_path):
    write(tmp_path, orders=orders(action=["Click", "order", "", "view", "view", "view"]))
    kind = {"column": "action", "weights": {"click": 0.2, "order": 1}}
    reading = read(tmp_path, {"kind": kind})
    assert reading.dataset.events["kind"].to_list() == ["click", "order", "order"]
    assert reading.summary.set_aside == {"events: with a kind that has no weight": 3}
    assert "`view`" in reading.summary.warnings[0]


@given(
    st.lists(
        st.tuples(
            *[st.sampled_from(["10", "9", "é", "Z"])] * 2, st.integers(1, 2), st.sampled_from("xy")
        ),
        min_size=1,
    )
)
def test_events_are_sorted_and_distinct_as_a_dataset_promises(tmp_path_factory, rows):
    frame = pl.DataFrame(rows, ["user", "item", "time", "kind"], orient="row")
    frame = frame.with_columns(time=pl.datetime(2024, 3, "time", time_zone="UTC"))
    kind = {"column": "kind", "weights": {"y": 1, "x": 1}}
    spec = spec_in(tmp_path_factory.getbasetemp(), {"kind": kind})
    reading = read_dataset(spec, frames={"orders.csv": frame})
    assert_frame_equal(reading.dataset.events, Dataset.of(spec, frame.unique(EVENT_KEY)).events)
    assert reading.summary.events + sum(reading.summary.set_aside.values()) == len(rows)
    assert reading.summary.users == frame["user"].n_unique()


def test_events_of_delisted_items_and_shelves_are_no_fault(tmp_path):
    write(tmp_path, orders=orders(item="aaabbbbbbb", shop="1221111111"), stores="id,shop\na,1\n")
    reading = read(tmp_path, {"group": "shop"}, {"groups": "shop"})
    assert (reading.summary.events, reading.delisted.height) == (3, 7)
    assert "row 5: `item` is `b`, an item that is not in the" in reading.summary.warnings[0]


@pytest.mark.parametrize(
    ("items", "message"), [("xyz", "ids look like `01`"), ("123", "has `01`.*leading zeros")]
)
def test_ids_that_do_not_match_the_catalogue_are_refused(tmp_path, items, message):
    write(tmp_path, orders=orders(item=items), stores="id\n01\n02\n3\n")
    with pytest.raises(InputError, match=message):
        read(tmp_path, items={})
