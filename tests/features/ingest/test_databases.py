"""A query gives what a file of its rows would, and can change nothing."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from unittest import mock
from urllib.parse import quote

import duckdb
import pytest
import yaml

from tests.features.ingest.exports import read, read_dataset
from tests.features.store.exports import Exports
from tests.postgres import postgres_server
from tests.services import free_port
from twotower_core.errors import InputError, TwotowerError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.drafting.draft import draft_spec
from twotower_features.ingest.chunks import ChunkReader

PASSWORD = "Xyzzy1@/%Plugh2"
TABLES = """
    create table stores (id integer, name text);
    insert into stores values (1, 'Açaí'), (2, 'Noir');
    create table orders (customer_id text, store_id int, created_at timestamp, total numeric(6, 2));
    insert into orders values
        ('007', 1, '2024-03-04 12:00:00', 8.25), ('7', 2, '2024-03-05 12:00:00', null),
        ('7', 1, '2024-03-06 12:00:00', 30);
"""
EVENTS = {"user": "customer_id", "item": "store_id", "time": "created_at", "value": "total"}
EXPECTED = [
    ("007", "1", datetime(2024, 3, 4, 11, tzinfo=UTC), 8.25),
    ("7", "2", datetime(2024, 3, 5, 11, tzinfo=UTC), None),
    ("7", "1", datetime(2024, 3, 6, 11, tzinfo=UTC), 30),
]


@pytest.fixture(scope="module")
def postgres():
    """The address, with `{}` for the password."""
    import psycopg

    with postgres_server(PASSWORD) as port:
        address = f"postgresql://postgres:{{}}@127.0.0.1:{port}/postgres"
        with psycopg.connect(address.format(quote(PASSWORD, safe=""))) as connection:
            connection.execute(TABLES)
        yield address


@pytest.fixture(params=["sqlite", "duckdb", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, tmp_path, monkeypatch):
    if request.param == "postgres":
        monkeypatch.setenv("SHOP_PASSWORD", PASSWORD)
        return request.getfixturevalue("postgres").format("${SHOP_PASSWORD}")
    path = tmp_path / "shop 100%.db"
    if request.param == "sqlite":
        with closing(sqlite3.connect(path)) as connection:
            connection.executescript(TABLES)
    else:
        with duckdb.connect(path) as connection:
            connection.execute(TABLES)
    return str(path)


def rows_of(folder, path, sql="select * from orders", **events):
    reading = read(folder, EVENTS | {"path": path, "sql": sql} | events, timezone="Europe/Paris")
    return reading.dataset.events.select("user", "item", "time", "value").rows()


def test_a_query_gives_its_rows(tmp_path, database):
    sql = "select * from orders o join stores s on s.id = o.store_id where name like '%' || ':x';"
    assert rows_of(tmp_path, database, sql.replace(" || ':x'", "")) == EXPECTED
    with pytest.raises(InputError, match="has no rows to use"):
        rows_of(tmp_path, database, sql)


@pytest.mark.parametrize(
    "sql",
    [
        "delete from orders",
        "delete from orders returning *",
        "commit; delete from orders; select * from orders",
        "set transaction read write; delete from orders; commit; select * from orders",
    ],
)
def test_a_query_cannot_write(tmp_path, database, sql):
    with pytest.raises(InputError):
        rows_of(tmp_path, database, sql)
    assert rows_of(tmp_path, database) == EXPECTED


def test_a_wrong_or_missing_query_is_explained(tmp_path, database):
    with pytest.raises(InputError, match=r"Cannot query .*ordrs"):
        rows_of(tmp_path, database, "select * from ordrs")
    with pytest.raises(InputError, match=r"give the table's query in `sql`.*`orders`"):
        rows_of(tmp_path, database, None)


def test_init_finds_the_log_and_the_catalogue(tmp_path, database):
    spec = Spec.parse(yaml.safe_load(draft_spec(database, None, tmp_path)), tmp_path)
    assert read_dataset(spec).dataset.items["label"].to_list() == ["Açaí", "Noir"]


def test_duckdbs_own_types(tmp_path):
    duckdb.connect(tmp_path / "empty.db").close()
    sql = """select unnest(['u', 'v']) customer_id, 1 store_id, 2 total, interval 1 day wait,
        unnest(['2024-03-04'::timestamp, 'infinity']) created_at"""
    assert [row[0] for row in rows_of(tmp_path, "empty.db", sql, max_set_aside=0.5)] == ["u"]


def test_a_missing_file_is_not_made(tmp_path):
    with pytest.raises(InputError, match="There is no file"):
        rows_of(tmp_path, "sqlite:///shop.db")
    assert not list(tmp_path.iterdir())


def test_a_variable_that_is_not_set_is_named(tmp_path):
    with pytest.raises(InputError, match="needs the environment variable `NO_SUCH_PASSWORD`"):
        rows_of(tmp_path, "postgresql://reader:${NO_SUCH_PASSWORD}@127.0.0.1/shop")


@pytest.mark.slow
def test_postgresqls_own_types(tmp_path, postgres):
    sql = """select 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11'::uuid customer_id, array[1, 2] store_id,
        '2024-03-04 12:00+05'::timestamptz created_at, '{"total": 9}'::jsonb paid"""
    user, time = "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11", datetime(2024, 3, 4, 7, tzinfo=UTC)
    rows = rows_of(tmp_path, postgres.format(quote(PASSWORD, safe="")), sql, value="paid.total")
    assert rows == [(user, "1", time, 4.5), (user, "2", time, 4.5)]


@pytest.mark.slow
def test_a_wrong_password_is_final_an_outage_may_pass_and_neither_is_quoted(tmp_path, postgres):
    down = f"postgresql://postgres:{{}}@127.0.0.1:{free_port()}/postgres"
    for address, is_final in ((postgres, True), (down, False)):
        with pytest.raises(TwotowerError, match="Cannot connect to") as raised:
            rows_of(tmp_path, address.format("Xyzzy1"))
        assert isinstance(raised.value, InputError) == is_final
        assert "Xyzzy1" not in str(raised.value)


@pytest.mark.slow
def test_init_keeps_the_password_out_of_the_spec(tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "")
    draft = draft_spec(postgres.format(quote(PASSWORD, safe="")), None, tmp_path)
    assert "It reads 3 events" in draft
    assert "${POSTGRES_PASSWORD}" in draft
    assert "Xyzzy1" not in draft


@pytest.mark.parametrize("time", ["created_at", "Placed At"])
def test_every_database_takes_the_query_for_its_new_rows(tmp_path, database, time):
    sql = f'select customer_id, store_id, total, created_at as "{time}" from orders -- all\n'
    events = EVENTS | {"path": database, "sql": sql, "time": time}
    content = {"name": "shop", "timezone": "Europe/Paris", "events": events}
    exports = Exports(tmp_path, Settings(home=tmp_path / "home"), content)
    exports.read()
    with mock.patch.object(ChunkReader, "_note_counts") as whole_reading:
        assert exports.events("user", "item", "time", "value") == EXPECTED
    assert not whole_reading.called
