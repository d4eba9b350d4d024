"""Computed columns, rows that continue the one above, and lists of items."""

import json

import pytest

from tests.features.ingest.exports import orders, read, write
from twotower_core.errors import InputError

SHOP = """
    Name,user,time,item,Status,Cancelled at,Currency,Total
    #1,ann,2024-03-04 12:00,a,paid,,EUR,12
    #1,ann,2024-03-04 12:00,b,,,,
    #2,bob,2024-03-05 12:00,a,refunded,2024-03-06,EUR,9
    #2,bob,2024-03-05 12:00,c,,,,
"""


def events_of(folder, *columns, **events):
    return read(folder, events).dataset.events.select(columns).rows()


@pytest.mark.parametrize(
    ("compute", "value"),
    [
        ({"total": "quantity * price"}, 2469),
        ({"net": "price - 4.5", "total": "quantity * net"}, 2460),
        ({"price": "price * 2", "total": "price"}, 2469),
        ({"total": "coalesce(tip, 0) + length(code)"}, 3),
        ({"total": "case when code = '007' then quantity end"}, 2),
        ({"total": "length(if(quantity > 1, code, tip))"}, 3),
        ({"total": "1709553600000000 - micros"}, 1),
        ({"total": "hour(time) + length(cast(code as text))"}, 15),
        ({"total": "list_sum(list_transform([1, 2], lambda n: n * quantity))"}, 6),
    ],
)
def test_compute(tmp_path, compute, value):
    write(
        tmp_path,
        orders=orders(
            quantity="2", price=["$1,234.50"], tip=[""], code=["007"], micros=[1709553599999999]
        ),
    )
    assert events_of(tmp_path, "value", compute=compute, value="total") == [(value,)]


def test_a_computed_id_keeps_its_zeros_and_may_be_joined_on_and_filtered(tmp_path):
    write(tmp_path, orders=orders(shop=["07", "08"], sku="12"), menu="key,dish\n07/1,pho\n08/2,bun")
    join = {"path": "menu.csv", "using": "key"}
    keys = {"compute": {"key": "shop || '/' || sku"}, "where": "key != '08/2'", "join": join}
    assert events_of(tmp_path, "item", item="dish", **keys) == [("pho",)]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("prise * 2", "no column `prise` in orders.csv, which `events.compute.total` names"),
        ("price *", "`events.compute.total` is not an SQL expression"),
        ("time - time", "gives an interval"),
        ("sum(price)", "one value for each row"),
        ("(select 1 from 'orders.csv')", "the table's own columns"),
    ],
)
def test_bad_computations(tmp_path, sql, message):
    write(tmp_path, orders=orders(price="12"))
    with pytest.raises(InputError, match=message):
        read(tmp_path, {"compute": {"total": sql}, "value": "total"})


def test_a_computation_that_nothing_names_is_reported(tmp_path):
    write(tmp_path, orders=orders(price="12"))
    [warning] = read(tmp_path, {"compute": {"total": "price"}}).summary.warnings
    assert "`events.compute.total` is unused" in warning


@pytest.mark.parametrize("fill", [{}, {"fill_down": {"by": "Name", "columns": ["Cancelled at"]}}])
def test_every_line_of_a_cancelled_order_is_left_out_and_a_total_counts_once(tmp_path, fill):
    write(tmp_path, orders=SHOP)
    reading = read(tmp_path, {"where": '"Cancelled at" IS NULL', "value": "Total"} | fill)
    assert reading.dataset.events.select("item", "value").rows() == [("a", 12), ("b", None)]
    assert any("continue the one above" in each for each in reading.summary.warnings) != bool(fill)


def test_a_variant_is_as_available_as_its_product(tmp_path):
    products = "Handle,Title,Published,id\nmug,Mug,false,a\nmug,,,b\ntea,Tea,true,c\n"
    write(tmp_path, orders=orders(item="abc"), stores=products)
    items = read(tmp_path, items={"available": "Published", "label": "Title"}).dataset.items
    assert items.select("label", "available").rows() == [("Mug", False)] * 2 + [("Tea", True)]


def test_a_products_further_images_are_no_faults(tmp_path):
    products = "Handle,Title,Published,id,Image\nmug,Mug,true,a,1.png\n" + "mug,,,,2.png\n" * 3
    write(tmp_path, orders=orders(item="a"), stores=products)
    summary = read(tmp_path, items={}).summary
    assert summary.set_aside == {"items: with no id, continuing the row above": 3}


def test_versions_of_one_item_do_not_continue_each_other(tmp_path):
    write(
        tmp_path, orders=orders(item="a"), stores="id,name,until,by\na,Old,2024-01-01,x\na,New,,\n"
    )
    items = read(tmp_path, items={"label": "name", "where": "until IS NULL"}).dataset.items
    assert items["label"].to_list() == ["New"]


def test_a_condition_that_splits_an_order_is_questioned(tmp_path):
    write(tmp_path, orders=orders(user="uuv", item="aba", void=["", "yes", ""]))
    reading = read(tmp_path, {"where": "void IS NULL"})
    assert "row 2: `void` is empty, though another line" in reading.summary.warnings[0]
    fill = {"by": ["user", "time"], "columns": ["void"]}
    assert events_of(tmp_path, "user", where="void IS NULL", fill_down=fill) == [("v",)]


def test_fill_down_stays_within_a_group(tmp_path):
    write(tmp_path, orders=orders(order=["1", "2", "1", "", ""], app=["ios", "", "", "web", ""]))
    keys = {"fill_down": {"by": "order", "columns": "app"}, "features": {"app": "category"}}
    assert events_of(tmp_path, "context.app", **keys) == [
        ("ios",),
        (None,),
        ("ios",),
        ("web",),
        (None,),
    ]


@pytest.mark.parametrize(
    "cell", ['[""a"", ""b""]', "['a', 'b']", "['a' 'b']", "{a,b}", "[a, b]", "('a', 'b')", "a\x02b"]
)
def test_a_list_of_items_is_an_event_for_each(tmp_path, cell):
    write(tmp_path, orders=orders(item=[cell, "c"], total=["10", "3"]))
    expected = [("a", 5), ("b", 5), ("c", 3)]
    assert events_of(tmp_path, "item", "value", value="total") == expected
    assert events_of(tmp_path, "item", "value", value="v", compute={"v": "total + 0"}) == expected


@pytest.mark.parametrize(
    ("cell", "field"), [("[{sku=a, n=2}, {sku=b, n=1}]", "sku"), ("[{a, 2}, {b, 1}]", "1")]
)
def test_records_as_query_engines_print_them(tmp_path, cell, field):
    write(tmp_path, orders=orders(item=[cell]))
    with pytest.raises(InputError, match=f"holds records.*`item.{field}`"):
        read(tmp_path)
    assert events_of(tmp_path, "item", item=f"item.{field}") == [("a",), ("b",)]


def test_records_give_an_event_each_with_their_own_fields(tmp_path):
    basket = [{"item_id": "a", "price": 2, "quantity": 3}, {"item_id": "b", "price": 5}]
    rows = ({"user": "u", "time": "2024-03-04", "items": items} for items in (basket, []))
    (tmp_path / "orders.csv").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match=r"`items` holds records.*`items.item_id`"):
        read(tmp_path, {"item": "items"})
    compute = {"total": "items.price * coalesce(items.quantity, 1)"}
    keys = {"item": "items.item_id", "value": "total", "compute": compute}
    assert events_of(tmp_path, "item", "value", **keys) == [("a", 6), ("b", 5)]


@pytest.mark.parametrize("cells", [["a, b", "b, c", "c, a"], ["p1, p2", "p1, p3"]])
def test_items_joined_by_commas_are_refused_with_a_remedy_that_works(tmp_path, cells):
    write(tmp_path, orders=orders(item=cells))
    with pytest.raises(InputError, match="looks like a list of items"):
        read(tmp_path)
    assert read(tmp_path, {"compute": {"item": "string_split(item, ',')"}}).summary.items == 3


def test_a_name_may_hold_a_comma(tmp_path):
    write(tmp_path, orders=orders(item=["Tea, green", "Tea, black", "Mug"]))
    assert read(tmp_path).summary.items == 3
