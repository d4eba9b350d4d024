"""Conditions, joins, hours, groups and reach."""

import re
from datetime import UTC, datetime, time

import polars as pl
import pytest
import yaml

from tests.features.ingest.exports import PLACE, orders, read, read_dataset, spec_in, write
from tests.services import ROOT
from twotower_core.errors import InputError
from twotower_core.spec import Spec

SALES = """
    user;item;time;Quantity;Invoice No;paid;shipped;code;rating
    1;a;2024-03-04;10;536365;yes;13/03/2024;007;
    2;a;2024-03-04;-1;C536379;no;02/04/2024;7;1
    c3;a;2024-03-04;2,5;536380;Yes;01/02/2024;7;5
"""
HOURS = {"path": "hours.csv", "item": "id", "day": "day", "opens": "opens", "closes": "closes"}
HOUR, DAY = 60, 24 * 60


@pytest.mark.parametrize(
    ("where", "users"),
    [
        ("quantity > 0", ["1", "c3"]),
        ("Quantity BETWEEN 2 AND 9 -- a comment", ["c3"]),
        ("invoice_no NOT LIKE 'C%'", ["1", "c3"]),
        ('length("Invoice No") = 7', ["2"]),
        ("paid", ["1", "c3"]),
        ("paid = 'no'", ["2"]),
        ("shipped >= '2024-03-01'", ["1", "2"]),
        ("shipped > time", ["1", "2"]),
        ("code = '007'", ["1"]),
        ("rating > 1 OR rating IS NULL", ["1", "c3"]),
        ('"user" IS NOT NULL', ["1", "2", "c3"]),
    ],
)
def test_where(tmp_path, where, users):
    write(tmp_path, orders=SALES)
    reading = read(tmp_path, {"where": where})
    assert reading.dataset.events["user"].to_list() == users
    assert sum(reading.summary.set_aside.values()) == 3 - len(users)
    assert not reading.summary.warnings


def test_where_says_when_an_empty_cell_drops_a_row(tmp_path):
    write(tmp_path, orders=SALES)
    assert "row 2: `rating` is empty" in read(tmp_path, {"where": "rating > 1"}).summary.warnings[0]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("quantty > 0", "no column `quantty` in orders.csv, which `events.where` names"),
        ("quantity >", "not an SQL condition"),
        ("quantity > 99", "no rows to use. 3 rows left out by `where`"),
        ("sum(quantity) > 0", "for each row"),
        ("nonsense(quantity)", "cannot be applied"),
        ("item IN (SELECT item FROM 'orders.csv')", "the table's own columns"),
        ("true) FROM read_text('orders.csv'", "the table's own columns"),
        ("true); SELECT (1", "the table's own columns"),
        ("getenv('HOME') != ''", "cannot be applied"),
    ],
)
def test_bad_conditions(tmp_path, where, message):
    write(tmp_path, orders=SALES)
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"where": where})


def test_events_of_items_left_out_are_not_faults(tmp_path):
    write(tmp_path, orders=orders(item="abbb"), stores="id,test\na,0\nb,1\n")
    assert read(tmp_path, items={"where": "test = 0"}).summary.set_aside == {
        "items: left out by `where`": 1,
        "events: with an item left out by `items.where`": 3,
    }


ADDRESSES = "user,no,lat,lon\nann,1,40.7,-74\nann,1,40.7,-74\nann,2,40.8,-73.9\n"
JOINED = {"location": PLACE, "join": {"path": "addresses.csv", "using": ["user", "no"]}}


def test_a_join_brings_coordinates_and_never_multiplies_events(tmp_path):
    log = orders(user=["ann", "ann", "bob"], item="abc", no=["2.0", "1.0", "1.0"])
    write(tmp_path, orders=log, addresses=ADDRESSES)
    reading = read(tmp_path, JOINED)
    assert reading.dataset.events["lat"].to_list() == [40.8, 40.7, None]
    assert (
        "row 4: `user` is [private] and `no` is [private], which no row"
        in reading.summary.warnings[0]
    )


@pytest.mark.parametrize(
    ("addresses", "message"),
    [
        (
            ADDRESSES + "ann,2,41,-73\n",
            "addresses.csv row 5: `user` is .private. and `no` is .private., a dup",
        ),
        (ADDRESSES.replace("ann", "cat"), "Nor does any other row match"),
        (ADDRESSES.replace("no", "number"), "`no` in addresses.csv, which `events.join.using`"),
        (ADDRESSES.replace("lon", "x"), "`lon` in orders.csv or addresses.csv"),
    ],
)
def test_bad_joins(tmp_path, addresses, message):
    write(tmp_path, orders=orders(user=["ann"], no="1"), addresses=addresses)
    with pytest.raises(InputError, match=message):
        read(tmp_path, JOINED)


def test_joins_chain_and_gather_tags_from_a_long_table(tmp_path):
    write(
        tmp_path,
        orders=orders(item="a"),
        stores="id\na\nb\n",
        dishes="store,dish,chain\na,soup,1\na,pie,1\na,soup,1\n",
        chains="chain,brand\n1,Soups\n",
    )
    joins = [
        {"path": "dishes.csv", "using": {"id": "store"}},
        {"path": "chains.csv", "using": "chain"},
    ]
    features = {"dish": "tags", "brand": "category"}
    items = read(tmp_path, items={"join": joins, "features": features}).dataset.items
    assert items.select("item.dish", "item.brand").rows() == [
        (["soup", "pie"], "Soups"),
        (None, None),
    ]


def shifts_of(folder, rows, **hours):
    write(
        folder, orders=orders(item="a"), stores="id\na\nb\n", hours=f"id,day,opens,closes\n{rows}"
    )
    given, other = read(folder, items={"hours": HOURS | hours}).dataset.items["hours"].to_list()
    assert other is None
    return [(shift["opens"], shift["closes"]) for shift in given]


@pytest.mark.parametrize(
    ("rows", "shifts"),
    [
        ("a,Monday,08:00,14:30\na,mon,17:00:00,23:59:00", [(480, 870), (1020, DAY)]),
        ("a,SUN,6 pm,2:30AM", [(6 * DAY + 18 * HOUR, 7 * DAY + 150)]),
        ("a,Tues.,0800,24:00", [(DAY + 480, 2 * DAY)]),
        ("a,Mo,9,25:30", [(540, 1530)]),
        ("a,Mon,00:00,00:00", [(0, DAY)]),
        ("a,Mon,12am,noon", [(0, 720)]),
        ("a,Sun-Mon,1:00,2:00", [(60, 120), (6 * DAY + 60, 6 * DAY + 120)]),
        ("a,weekends,1:00,2:00", [(day * DAY + 60, day * DAY + 120) for day in (5, 6)]),
        ("a,7,1:00,2:00", [(6 * DAY + 60, 6 * DAY + 120)]),
        ("a,Mon,1730,200\na,Tue,30,15", [(1050, DAY + 120), (DAY + 30, 2 * DAY + 15)]),
        ("a,Mon,8:0,17.30\na,Sun,,", [(480, 1050)]),
        ("a,Mon,Closed,Closed\na,Tue,,", []),
    ],
)
def test_hours(tmp_path, rows, shifts):
    assert shifts_of(tmp_path, rows) == shifts


def test_weekdays_numbered_from_zero_need_mondays_number(tmp_path):
    with pytest.raises(InputError, match=r"`items.hours.monday`"):
        shifts_of(tmp_path, "a,0,1:00,2:00")
    assert shifts_of(tmp_path, "a,0,1:00,2:00", monday=0) == [(60, 120)]
    assert shifts_of(tmp_path, "a,0,1:00,2:00", monday=1) == [(6 * DAY + 60, 6 * DAY + 120)]
    assert len(shifts_of(tmp_path, "".join(f"a,{day},1:00,2:00\n" for day in range(7)))) == 7


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a,Mon,8:00,late", "hours.csv row 2: `closes` is `late`, which is not a time of day"),
        ("a,Mon,8:00,8:75", "not a time of day"),
        ("a,Mon,9.25,17.50", "a fraction of an hour"),
        ("a,Mon,9,1730", "could be hours or minutes"),
        ("a,Mon,540,1020", "looks like minutes since midnight"),
        ("a,Mon,8:00,", "needs both times"),
        ("a,Someday,8:00,9:00", "`Someday`, which is not a weekday"),
        ("a,T,8:00,9:00", "not a weekday"),
        ("z,Mon,8:00,9:00", "No item in hours.csv is in the catalogue"),
    ],
)
def test_unreadable_hours(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        shifts_of(tmp_path, rows)


@pytest.mark.parametrize("form", ["parquet", "excel"])
def test_hours_with_typed_times(tmp_path, form):
    hours = pl.DataFrame({"id": ["a"], "day": "Mon", "opens": time(0), "closes": time(22, 20)})
    getattr(hours, f"write_{form}")(tmp_path / "typed.xlsx")
    assert shifts_of(tmp_path, "", path="typed.xlsx") == [(0, 1340)]


def test_hours_in_a_column_for_each_day_and_shift(tmp_path):
    days = ["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
    header = ",".join(f"{day}_{end}" for day in days for end in ("from1", "to1", "from2", "to2"))
    write(tmp_path, wide=f"id,{header}\na,1:00,2:00,3:00,4:00,5:00,6:00\nb\n")
    columns = {"opens": ["{day}_from1", "{day}_from2"], "closes": ["{day}_to1", "{day}_to2"]}
    shifts = shifts_of(tmp_path, "", path="wide.csv", day=None, **columns)
    assert shifts == [(60, 120), (180, 240), (DAY + 300, DAY + 360)]


@pytest.mark.parametrize(
    "groups", ["shops", {"path": "shelves.csv", "item": "id", "group": "shop"}]
)
def test_groups(tmp_path, groups):
    write(
        tmp_path,
        orders=orders(item="abbb", shop=["1", "2", "1", "9"]),
        stores="id,shops\na,1|2\nb,2\nc,\n",
        shelves="id,shop\na,1\na,2\nb,2\nb,2\ngone,2\n",
    )
    reading = read(tmp_path, {"group": "shop"}, {"groups": groups})
    assert reading.dataset.items["groups"].to_list() == [["1", "2"], ["2"], None]
    assert reading.summary.out_of_reach == 0.25
    assert "row 5: `shop` is `9`, an unknown group" in reading.summary.warnings[0]


def test_a_catalogue_may_have_a_row_for_each_group(tmp_path):
    write(tmp_path, orders=orders(item="a"), stores="id,name,shop\na,Milk,1\na,Milk,2\n")
    items = read(tmp_path, items={"groups": "shop", "label": "name"}).dataset.items
    assert items.select("label", "groups").rows() == [("Milk", ["1", "2"])]


def test_every_key_at_once(tmp_path):
    write(
        tmp_path,
        orders="""
            order_id,customer_id,address_no,store_id,created_at,total,action,search_text,platform,quantity
            1,007,1,10,03/04/2024 12:30,9.5,order,pizza,ios,1
            2,007,1,10,04/04/2024 12:30,9.5,order,,ios,-1
        """,
        addresses="customer_id,address_no,lat,lon\n007,1,40.75,-73.99\n",
        stores="""
            store_id,lat,lon,is_active,opened_at,closed_at,name,cuisine,price,dishes,menu
            10,40.74,-73.98,true,2023-01-01,,Joe's,Italian,2,"pizza,pasta",Thin pizza
        """,
        hours="store_id,weekday,from_time,to_time\n10,Wed,12:00,13:00\n",
        shelves="product_id,store_id\n10,10\n",
        customers="customer_id,plan\n007,plus\n",
    )
    (tmp_path / "spec.yaml").write_text("""
        name: eats
        timezone: America/New_York
        events:
          path: orders.csv
          user: customer_id
          item: store_id
          time: created_at
          time_format: "%d/%m/%Y %H:%M"
          location: {lat: lat, lon: lon}
          session: order_id
          value: total
          kind: {column: action, weights: {click: 0.2, order: 1}}
          query: search_text
          group: store_id
          features: {platform: category}
          where: "quantity > 0"
          join: {path: addresses.csv, using: [customer_id, address_no]}
        items:
          path: stores.csv
          id: store_id
          location: {lat: lat, lon: lon}
          radius_km: 10
          available: is_active
          listed: {from: opened_at, until: closed_at}
          hours: {path: hours.csv, item: store_id, day: weekday, opens: from_time, closes: to_time}
          groups: {path: shelves.csv, item: product_id, group: store_id}
          label: name
          features: {cuisine: category, price: number, dishes: tags, menu: text}
        users:
          path: customers.csv
          id: customer_id
          features: {plan: category}
    """)
    reading = read_dataset(Spec.load(tmp_path / "spec.yaml"))
    when = datetime(2024, 4, 3, 16, 30, tzinfo=UTC)
    event = ("007", "10", when, "order", 40.75, -73.99, "1", 9.5, "pizza", "10", "ios")
    assert reading.dataset.events.rows() == [event]
    assert reading.dataset.items.row(0)[-4:] == ("Italian", 2, ["pizza", "pasta"], "Thin pizza")
    assert reading.summary.out_of_reach == 0


def test_listing_dates_availability_and_profiles(tmp_path):
    write(
        tmp_path,
        orders=orders(item="ab"),
        stores="id,since,until,live\na,2024-03-05,9999-12-31,Y\nb,,,0\n",
        customers="id,plan,age\nu000,2.0,\n",
    )
    items = {"listed": {"from": "since", "until": "until"}, "available": "live"}
    users = {"path": "customers.csv", "id": "id", "features": {"plan": "category", "age": "number"}}
    reading = read(tmp_path, items=items, users=users)
    assert reading.dataset.items["listed_from"].to_list() == [
        datetime(2024, 3, 5, tzinfo=UTC),
        None,
    ]
    assert reading.dataset.items["available"].to_list() == [True, False]
    assert reading.dataset.users.rows() == [("u000", "2", None)]
    assert reading.summary.out_of_reach == 0.5
    assert "`age` is empty in every row of users." in reading.summary.warnings


def reach_summary(folder, radius_km, events=PLACE):
    """Orders from 1.1, 2.2, 3.3 and 4.4 km north of a store in Rome."""
    frames = {
        "orders.csv": pl.read_csv(
            orders(lat=[41.91, 41.92, 41.93, 41.94], lon=[12.5] * 4).encode()
        ),
        "stores.csv": pl.DataFrame({"id": ["a"], "lat": 41.9, "lon": 12.5}),
    }
    spec = spec_in(folder, {"location": events}, {"location": PLACE, "radius_km": radius_km})
    return read_dataset(spec, frames=frames).summary


@pytest.mark.parametrize(
    ("radius_km", "share", "warning"),
    [(5, 0, None), (3, 0.5, "in miles?"), (1, 1, "too small"), (5000, 0, "in metres?")],
)
def test_the_share_out_of_reach(tmp_path, radius_km, share, warning):
    summary = reach_summary(tmp_path, radius_km)
    assert summary.out_of_reach == share
    assert [warning in each for each in summary.warnings] == [True] * bool(warning)


def test_a_swap_that_lands_on_land_shows_in_the_distances(tmp_path):
    with pytest.raises(InputError, match="latitude and longitude swapped"):
        reach_summary(tmp_path, 5, {"lat": "lon", "lon": "lat"})


def test_orders_with_no_location_are_near_everything(tmp_path):
    summary = reach_summary(tmp_path, 1, None)
    assert (summary.events, summary.out_of_reach) == (4, 0)
    assert "4 of 4 events have no location" in summary.warnings[0]


def test_the_examples_in_the_docs_are_valid(tmp_path):
    page = (ROOT / "docs/your-data.md").read_text(encoding="utf-8")
    examples = re.findall(r"```yaml\n(.*?)```", page, re.DOTALL)
    specs = [spec_in(tmp_path, **yaml.safe_load(example)) for example in examples]
    assert any(spec.events.where for spec in specs)
