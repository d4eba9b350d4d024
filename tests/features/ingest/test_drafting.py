"""A draft runs as it is, or says which line to change."""

import pytest
import yaml

from tests.features.ingest.exports import orders, read_dataset, write
from tests.features.ingest.test_assembly import SHOP
from twotower_core.spec import Spec
from twotower_features.drafting.draft import draft_spec

STORES = """
    Store list

    No;Title;Latitude;Longitude;Cuisine;Price;Dishes;About;Country
    1;Joe's;40,74;-73,98;Pizza;2,5;pizza,pasta;Thin pizza from a coal oven since 1975;US
    2;Noir;40,73;-73,97;French;3;crepes,coffee;A small cafe with crepes all day;US
    3;Bowl;40,72;-73,99;Pizza;1;rice;Rice bowls and broth made to order;US
"""


def drafted(folder, items=True):
    text = draft_spec(folder / "orders.csv", folder / "stores.csv" if items else None, folder)
    return text, Spec.parse(yaml.safe_load(text), folder)


def test_ids_times_places_and_feature_kinds_are_proposed(tmp_path):
    log = """
        Order #,Paid by,Customer ID,Seller,Delivered,Created At,lat,lng,Grand Total
        1,1,007,3,,2024-03-04 12:00,40.75,-73.99,10.5
        2,1,007,1,2024-03-05 13:00,2024-03-05 12:00,40.75,-73.99,8
        3,1,8,1,,2024-03-06 12:00,40.71,-73.98,9
    """
    write(tmp_path, orders=log, stores=STORES)
    _, spec = drafted(tmp_path)
    events, items = spec.events, spec.items
    assert (events.user, events.item, events.time) == ("Customer ID", "Seller", "Created At")
    assert (events.location.lon, events.value) == ("lng", "Grand Total")
    assert (items.id, items.label, items.location.lat) == ("No", "Title", "Latitude")
    assert items.features == {
        "Cuisine": "category",
        "Price": "number",
        "Dishes": "tags",
        "About": "text",
    }
    assert spec.timezone == "America/New_York"
    assert read_dataset(spec).summary.events == 3


def test_coordinates_that_are_not_degrees_are_left_out(tmp_path):
    write(tmp_path, orders=orders(item="ab"), stores="id,lat,lon\na,-0.58,0.75\nb,-0.47,0.74\n")
    text, spec = drafted(tmp_path)
    assert spec.items.location is None
    assert "UNSURE" in text
    assert "not degrees" in " ".join(text.replace("#", "").split())
    assert read_dataset(spec).summary.items == 2


def test_unsettled_dates_leave_one_line_to_uncomment(tmp_path):
    write(tmp_path, orders=orders(time=["3/4/2012", "5/4/2012"]))
    text, _ = drafted(tmp_path, items=False)
    assert text.startswith("# UNSURE: this draft needs an edit")
    edited = text.replace('# time_format: "%d/%m', 'time_format: "%d/%m')
    assert read_dataset(Spec.parse(yaml.safe_load(edited), tmp_path)).summary.first_event.month == 4


def test_unfamiliar_names_are_guessed_from_the_values_and_stay_text(tmp_path):
    log = "no,{x}: #y,wann\n" + "".join(f"k{n % 4},w{n % 2},2024-03-0{n}\n" for n in range(1, 9))
    write(tmp_path, orders=log)
    text, spec = drafted(tmp_path, items=False)
    assert (spec.events.user, spec.events.item, spec.events.time) == ("no", "{x}: #y", "wann")
    assert "UNSURE: no column is clearly the `user`" in text


def test_a_date_keeps_its_time_of_day_and_a_refund_counts_for_nothing(tmp_path):
    log = """
        Date,Time,Item,Event Type,Customer ID
        2024-03-04,08:15:00,latte,Payment,ann
        2024-03-04,09:15:00,latte,Refund,ann
    """
    write(tmp_path, orders=log)
    events = drafted(tmp_path, items=False)[1].events
    assert (events.date, events.time) == ("Date", "Time")
    assert events.kind.weights == {"Payment": 1, "Refund": 0}


@pytest.mark.parametrize(
    ("column", "values"),
    [("is_open", "10"), ("status", ["active", "draft"]), ("is_closed", ["no", "yes"])],
)
def test_a_flag_of_being_open_is_drafted_as_available(tmp_path, column, values):
    stores = f"id,{column}\na,{values[0]}\nb,{values[1]}\n"
    write(tmp_path, orders=orders(item="abab"), stores=stores)
    spec = drafted(tmp_path)[1]
    assert read_dataset(spec).dataset.items["available"].to_list() == [True, False]
    assert not spec.items.features


def test_another_encoding_and_a_missing_header_are_drafted_as_doubts(tmp_path):
    log = "".join(f"ann{n % 3},crème{n % 2},2024-03-0{n} 12:00\n" for n in range(1, 9))
    (tmp_path / "orders.csv").write_bytes(log.encode("cp1252"))
    text, spec = drafted(tmp_path, items=False)
    assert read_dataset(spec).dataset.events["item"].to_list().count("crème0") == 4
    assert "UNSURE: the file is not UTF-8" in text
    assert "UNSURE: the first row looks like data" in text


def test_cancelled_orders_are_drafted_out(tmp_path):
    write(tmp_path, orders=orders(status=["completed", "cancelled", ""]))
    assert read_dataset(drafted(tmp_path, items=False)[1]).summary.events == 2


def test_continuation_rows_are_drafted_as_fill_down(tmp_path):
    write(tmp_path, orders=SHOP)
    spec = drafted(tmp_path, items=False)[1]
    assert spec.events.fill_down.by == ("Name",)
    assert read_dataset(spec).dataset.events["item"].to_list() == ["a", "b"]
