"""An hourly run reads what is new, and reads it as it would have read the whole."""

import os
import sqlite3
from contextlib import closing
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from unittest import mock

import polars as pl
import pytest

from tests.features.shop import Shop, at
from tests.features.store.exports import COLUMNS, SPEC, Exports, in_small_pieces
from twotower_core.errors import InputError
from twotower_core.runtime.executor import in_process
from twotower_core.settings import Settings
from twotower_features.export import set_aside_file
from twotower_features.ingest import reading_plan, witnesses
from twotower_features.ingest.sources import databases, formats
from twotower_features.materialization import plans
from twotower_features.materialization.erasure import erase_user

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unregistered")]

CROWD = [(f"user{number:02}", "abc"[number % 3], 10 + number) for number in range(40)]


@pytest.fixture
def exports(tmp_path):
    exports = Exports(tmp_path, Settings(home=tmp_path / "home"), executor=in_process)
    exports.orders("1", CROWD)
    exports.items("abc")
    exports.users("1", [("user01", "gold")])
    return exports


def only_events(exports, **keys):
    return replace(exports, content={"name": "shop", "events": COLUMNS | {"path": "log"} | keys})


@pytest.fixture
def opened(monkeypatch):
    """The names of the files that are read."""
    names, unpacked = [], formats.unpacked
    monkeypatch.setattr(formats, "unpacked", lambda file: names.append(file.name) or unpacked(file))
    return names


def stored(exports):
    return {name: exports.store.storage.read(name) for name in exports.store.storage.names()}


def test_only_new_files_are_read_and_only_their_users_computed(exports, opened, monkeypatch):
    in_small_pieces(monkeypatch, shard=20)
    first, _ = exports.run()
    before = stored(exports)
    opened.clear()
    again, written = exports.run()
    assert (opened, written, again.summary, stored(exports)) == ([], 0, first.summary, before)

    exports.orders("2", [("user07", "a", 5), ("newcomer", "b", 99)])
    with mock.patch.object(plans, "history_rows", wraps=plans.history_rows) as computed:
        assert exports.run()[1] == 2
    users = [user for call in computed.call_args_list for user in call.args[1].only]
    assert (opened, users) == (["orders/2.csv"], ["newcomer", "user07"])


def test_an_edit_that_keeps_the_size_and_the_time_of_a_file_is_noticed(exports):
    exports.run()
    file = exports.folder / "orders/1.csv"
    before = file.stat()
    file.write_text(file.read_text().replace("user01,b", "user01,c"))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert exports.run()[1] == 1


def test_a_refused_export_leaves_the_store_as_it_was(exports):
    exports.run()
    before = stored(exports)
    exports.orders("2", [("newcomer", "b", 99)])
    exports.read(commit=False)
    exports.write("orders/3.csv", "user,item\nann,a\n")
    with pytest.raises(InputError, match=r"3\.csv has no column"):
        exports.read()
    assert stored(exports) == before


def test_the_store_compacts_itself_and_cuts_shards_that_grow(exports, monkeypatch):
    in_small_pieces(monkeypatch, shard=30, sample=1000)
    for hour in range(12):
        exports.orders(
            f"hour{hour}", [(f"user{n:02}", "a", 100 + hour) for n in range(hour, 40, 8)]
        )
        events = exports.run()[0].market.tables.events
        assert max(shard.rows for shard in events.shards) <= 50
    assert len(events.shards) > 2
    assert len(stored(exports)) <= 2 * len(events.shards) + 8


@pytest.mark.parametrize("damage", ["manifest.json", "a shard"])
def test_a_damaged_store_is_made_again(exports, damage):
    base = exports.run()[0].market.tables.events.shards[0].base
    features, storage = exports.features(), exports.store.storage
    storage.write(damage, b"{") if damage == "manifest.json" else storage.remove([base])
    assert (exports.run()[1], exports.features()) == (0, features)


def test_erasure_reaches_every_file(exports, monkeypatch):
    in_small_pieces(monkeypatch, shard=10, sample=15)
    exports.orders("2", [("forget_me", "a", second) for second in range(1, 9)])
    exports.users("2", [("forget_me", "a secret plan")])
    exports.run()
    exports.orders("3", [("forget_me", "b", 50)])
    exports.run()
    shop = Shop(exports.settings, exports.spec)
    assert shop.traces("forget_me")
    erase_user(exports.spec, exports.settings, "forget_me")
    assert shop.traces("forget_me") == shop.traces("a secret") == []
    exports.orders("3", [("forget_me", "c", 51)])
    assert (exports.run()[0].summary.events, shop.traces("forget_me")) == (40, [])


def test_an_erasure_that_was_interrupted_is_finished_by_the_next_run(exports):
    exports.run()
    exports.journal.erase("user01")
    export, _ = exports.run()
    assert (export.summary.users, export.rows["users"]) == (39, 0)
    assert "user01" not in exports.features()["offline user_history"]


def test_rows_set_aside_stay_counted_and_listed_until_their_file_is_mended(exports):
    exports.orders("2", [("", "a", 1), ("ann", "a", 1)])
    exports.run()
    exports.orders("3", [("ann", "", 1), ("ann", "a", 1)])

    def found():
        counts = exports.run()[0].summary.set_aside
        listed = pl.read_csv(set_aside_file(exports.spec, exports.settings))
        assert sum(counts.values()) == len(listed)
        return sorted(listed.select("file", "reason").rows())

    later = [
        ("orders/3.csv", "with a duplicate of an earlier event"),
        ("orders/3.csv", "with no item"),
    ]
    assert found() == [("orders/2.csv", "with no user"), *later]
    exports.orders("2", [("ann", "a", 1)])
    assert found() == later


def test_the_share_of_faulty_rows_is_that_of_all_files(exports, monkeypatch):
    in_small_pieces(monkeypatch)
    exports.content = SPEC | {"events": SPEC["events"] | {"max_set_aside": 0.3}}
    exports.orders("0", [("", "a", 1)] * 15)
    assert exports.read().summary.events == 40
    exports.orders("2", [("", "a", 1)] * 3)
    with pytest.raises(InputError, match="18 of 58 rows"):
        exports.read()


def test_a_new_file_follows_the_earlier_ones_where_it_could_be_read_two_ways(exports):
    exports = only_events(exports, value="total")
    exports.write("log/1.csv", 'user,item,time,total\nann,"[a, b]",25/03/2024 10:00,"4,50"\n')
    exports.read()
    exports.write("log/2.csv", "user,item,time,total\nbob,[c],04/05/2024 10:00,1.250\n")
    assert exports.events("item", "time", "value")[-1] == (
        "c",
        datetime(2024, 5, 4, 10, tzinfo=UTC),
        1250,
    )


@pytest.mark.parametrize("is_hourly", [False, True])
@pytest.mark.parametrize(
    ("column", "earlier", "later", "meant"),
    [
        ("value", "1.250", "4,50", 1250),
        ("item", "[c]", "[a, b]", "c"),
        ("context.tags", "salt, pepper", "a|b|c|d", ["salt, pepper"]),
    ],
)
def test_later_rows_that_show_what_earlier_ones_meant_have_them_read_again(
    exports, monkeypatch, is_hourly, column, earlier, later, meant
):
    in_small_pieces(monkeypatch, chunk=9 if is_hourly else 3)
    exports = only_events(exports, value="value", features={"tags": "tags"})

    def write(name, user, *cells):
        row = {"time": "2024-03-04", "item": "a", "value": "1", "tags": "x"}
        given = ({column.removeprefix("context."): cell} for cell in cells)
        rows = [row | {"user": f"{user}{at}"} | each for at, each in enumerate(given)]
        exports.write(f"log/{name}.csv", pl.DataFrame(rows).write_csv())

    write(1, "ann", earlier, "1", "1")
    if is_hourly:
        assert exports.events(column)[0] != (meant,)
    write(2, "bob", later, later, later)
    assert exports.events(column)[0] == (meant,)


def test_a_rare_cell_that_settles_a_column_is_remembered(exports, monkeypatch, opened):
    monkeypatch.setattr(witnesses, "_ROWS", 3)
    exports, header = only_events(exports, value="total"), "user,item,time,total\n"
    rows = [f"u{n},a,2024-03-04,7\n" for n in range(200)]
    exports.write("log/1.csv", "".join([header, *rows, 'ann,a,2024-03-04,"4,50"\n']))
    exports.read()
    exports.write("log/2.csv", f"{header}zed,a,2024-03-04,1.250\n")
    assert (exports.events("value")[-1], opened) == ((1250,), ["log/1.csv", "log/2.csv"])


def test_a_key_of_json_may_first_appear_in_a_later_chunk(exports, monkeypatch):
    in_small_pieces(monkeypatch, chunk=1)
    exports, row = (
        only_events(exports, query="q"),
        '{"user": "%s", "item": "a", "time": "2024-03-04"%s}\n',
    )
    exports.write("log/1.jsonl", row % ("ann", "") + row % ("bob", ""))
    exports.write("log/2.jsonl", row % ("cat", ', "q": "sushi"'))
    assert exports.events("query") == [(None,), (None,), ("sushi",)]


def test_a_row_added_to_a_file_rewrites_no_base(exports, monkeypatch):
    in_small_pieces(monkeypatch, shard=20, sample=100)
    before = exports.read().market.tables.events.shards
    exports.orders("1", [*CROWD, ("user07", "a", 99)])
    after = exports.read().market.tables.events.shards
    assert [shard.base for shard in after] == [shard.base for shard in before]
    assert sum(bool(shard.recent) for shard in after) == 1


def test_new_rows_of_a_database_may_be_of_other_kinds_or_faulty(exports):
    kind = {"column": "kind", "weights": {"order": 1}}
    exports = only_events(exports, path="shop.db", sql="select * from orders", kind=kind)

    def add(*rows):
        with closing(sqlite3.connect(exports.folder / "shop.db")) as database, database:
            database.execute("create table if not exists orders (user, item, kind, time)")
            database.executemany("insert into orders values (?, 'a', ?, ?)", rows)
        return exports.read().summary

    start = int(at(0).timestamp())
    add(*(("ann", "order", start + 7200 * n) for n in range(3)))
    summary = add(
        *(("bob", "view", start + 86_400 + n) for n in range(3)), (None, "order", start + 86_400)
    )
    assert summary.events == 3
    assert any("1 row with no user" in warning for warning in summary.warnings)


def test_a_chunk_that_leaves_the_order_of_dates_open_waits_for_a_later_one(exports, monkeypatch):
    in_small_pieces(monkeypatch)
    exports = only_events(exports)
    exports.write(
        "log/1.csv", "user,item,time\n" + "".join(f"ann,a,{day}/3/2024\n" for day in range(1, 20))
    )
    assert [time.day for (time,) in exports.events("time")] == list(range(1, 20))


@pytest.mark.parametrize(
    "keys",
    [
        {"fill_down": {"by": "id", "columns": "user"}},
        {"compute": {"user": "max(user) OVER (PARTITION BY id)"}},
    ],
)
def test_rows_that_depend_on_each_other_are_read_together(exports, monkeypatch, keys):
    in_small_pieces(monkeypatch, chunk=1)
    exports = only_events(exports, **keys)
    exports.write("log/1.csv", "id,user,item,time\n1,ann,a,2024-03-04\n2,bob,a,2024-03-04\n")
    exports.read()
    exports.write("log/2.csv", "id,user,item,time\n1,,b,2024-03-04\n")
    assert exports.events("user", "item") == [("ann", "a"), ("ann", "b"), ("bob", "a")]


def test_an_edit_of_the_spec_or_of_a_joined_table_reaches_old_rows(exports):
    exports = only_events(exports, join={"path": "status.csv", "using": "item"}, where="paid")
    exports.write("log/1.csv", "user,item,time\nann,a,2024-03-04\nann,b,2024-03-04\n")
    exports.write("status.csv", "item,paid\na,true\nb,false\n")
    assert exports.events("item") == [("a",)]
    exports.write("status.csv", "item,paid\na,false\nb,true\n")
    assert exports.events("item") == [("b",)]
    exports.content["events"]["where"] = "NOT paid"
    assert exports.events("item") == [("a",)]


def test_a_condition_on_the_clock_is_applied_at_every_run(exports, opened):
    exports = only_events(exports, where="time > now() - INTERVAL 100 YEAR")
    exports.write("log/1.csv", "user,item,time\nann,a,2024-03-04\n")
    exports.read(), exports.read()
    assert opened == ["log/1.csv"] * 2


def test_a_row_from_the_future_is_read_again_when_its_time_nears(exports, opened):
    exports, soon = only_events(exports), datetime.now(UTC) + timedelta(days=3)
    exports.write("log/1.csv", "user,item,time\n" + "ann,a,2024-03-04\n" * 3 + f"bob,a,{soon:%F}\n")
    exports.read(), exports.read()
    assert len(opened) == 1
    with mock.patch.object(reading_plan, "datetime", now=lambda _: soon):
        exports.read()
    assert len(opened) == 2


@pytest.mark.parametrize("spelled", [datetime.isoformat, lambda time: int(time.timestamp())])
def test_a_database_is_asked_for_its_new_rows_and_daily_for_all(exports, monkeypatch, spelled):
    exports = only_events(exports, path="shop.db", sql="select * from orders;")
    fetched, column_of = [], databases.column_of
    monkeypatch.setattr(
        databases, "column_of", lambda cells: fetched.append(len(cells)) or column_of(cells)
    )

    def change(sql, *days):
        with closing(sqlite3.connect(exports.folder / "shop.db")) as database, database:
            database.execute("create table if not exists orders (user, item, time)")
            database.executemany(sql, [(spelled(at(day * 86_400)),) for day in days])

    def days(**options):
        fetched.clear()
        return [(time - at(0)).days for (time,) in exports.events("time", **options)]

    add, remove = "insert into orders values ('ann', 'a', ?)", "delete from orders where time = ?"
    change(add, *range(1, 31))
    assert days() == list(range(1, 31))
    change(add, 0, 31)
    change(remove, 5, 30)
    assert days() == [*range(1, 30), 31]
    assert max(fetched) <= 4
    assert days(quick=False) == [*range(5), *range(6, 30), 31]
