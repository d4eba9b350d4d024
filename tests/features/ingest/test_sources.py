"""A file as people save it gives the same result as a clean one."""

import csv
import gzip
import io
import uuid
from datetime import UTC, datetime

import fsspec
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

from tests.features.ingest.exports import PLACE, read, read_dataset, spec_in
from twotower_core.errors import InputError
from twotower_core.runtime.storage import Storage
from twotower_core.spec import Spec
from twotower_features.ingest.loader import read_table
from twotower_features.ingest.sources import text
from twotower_features.ingest.values import side_by_side

CLEAN = """\
user_id,item,time,lat,lon,total,search
007,17850,2024-03-04 12:30:00,40.75,-73.99,1234.5,café crème
7,17851,2024-03-25 19:05:00,40.73,-73.98,8.25,"rice, beans"
u3,17850,2024-04-02 08:00:00,40.71,-73.97,30,
"""
EVENTS = {"user": "user_id", "location": PLACE, "value": "total", "query": "search"}
EXPECTED = [
    ("007", "17850", datetime(2024, 3, 4, 12, 30, tzinfo=UTC), 40.75, 1234.5, "café crème"),
    ("7", "17851", datetime(2024, 3, 25, 19, 5, tzinfo=UTC), 40.73, 8.25, "rice, beans"),
    ("u3", "17850", datetime(2024, 4, 2, 8, tzinfo=UTC), 40.71, 30.0, None),
]
HEADER, *LINES = CLEAN.splitlines(keepends=True)
TYPED = pl.read_csv(CLEAN.encode(), try_parse_dates=True)


def rewritten(change=lambda row: row, **dialect):
    content = io.StringIO()
    csv.writer(content, **dialect).writerows(map(change, csv.reader(io.StringIO(CLEAN))))
    return content.getvalue()


def rows_of(reading):
    return reading.dataset.events.select("user", "item", "time", "lat", "value", "query").rows()


def read_file(folder, content, name="orders.csv", **events):
    (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return read(folder, EVENTS | {"path": name} | events)


SAVED = {
    "clean": CLEAN,
    "tabs": rewritten(delimiter="\t"),
    "pipes": rewritten(delimiter="|"),
    "decimal commas": rewritten(delimiter=";").replace(".", ",").replace("1234,5", "1.234,5"),
    "all quoted": rewritten(quoting=csv.QUOTE_ALL),
    "columns reversed": rewritten(lambda row: row[::-1]),
    "trailing separators": rewritten(lambda row: [*row, ""]),
    "spaces after commas": CLEAN.replace(",", ", ").replace(",  ", ", "),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": rewritten(delimiter="\t").encode("utf-16"),
    "spark's quotes": rewritten(
        lambda row: [*row, 'a "b" c'], doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL
    ),
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "padded cells": CLEAN.replace("u3,17850", "u3 ,\t17850").replace("007", "007\xa0"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title rows": f'"Orders, March"\nExported,2024-05-01\n\n{CLEAN}',
    "excel's hint": "sep=;\n" + rewritten(delimiter=";"),
    "empty rows": f"\n{HEADER}\n{LINES[0]}   \n{LINES[1]}{LINES[2]},,,,,,\n\n",
    "other headers": "User ID , Item,TIME,Lat,Lon,Total,Search\n" + "".join(LINES),
    "short last row": CLEAN.removesuffix(",\n"),
    "stray quote": rewritten(lambda row: [*row, "x"]).replace(",x", ',12" x'),
}


@pytest.mark.parametrize("form", SAVED)
def test_saved_forms_read_alike(tmp_path, form):
    reading = read_file(tmp_path, SAVED[form])
    assert rows_of(reading) == EXPECTED
    assert (reading.summary.set_aside, reading.summary.warnings) == ({}, [])


@pytest.mark.parametrize("form", ["parquet", "ndjson", "json", "excel"])
def test_formats(tmp_path, form):
    content = io.BytesIO()
    getattr(TYPED, f"write_{form}")(content)
    assert rows_of(read_file(tmp_path, content.getvalue(), "export")) == EXPECTED


def test_gzip(tmp_path):
    assert rows_of(read_file(tmp_path, gzip.compress(CLEAN.encode()), "A.CSV.GZ")) == EXPECTED


def test_nested_json_and_ids_of_both_types(tmp_path):
    lines = """\
        {"user_id": 9223372036854775807, "item": 1, "time": 1709555400, "at": {"x": 2}}
        {"user_id": "007", "item": 2.0, "time": 1709555400}"""
    (tmp_path / "orders.jsonl").write_text(lines)
    reading = read(tmp_path, {"path": "orders.jsonl", "user": "user_id", "value": "at.x"})
    rows = reading.dataset.events.select("user", "item", "value").rows()
    assert rows == [("007", "2", None), ("9223372036854775807", "1", 2)]


def test_a_workbook_with_a_cover_a_title_and_totals(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "orders.xlsx") as book:
        book.add_worksheet("About").write("A1", "Orders of March")
        sheet = book.add_worksheet("Data")
        sheet.write("B2", "Orders")
        TYPED.write_excel(book, sheet, position="B4")
        sheet.write_row("B9", ["Total", None, None, None, None, 1272.75])
    spec = spec_in(tmp_path, EVENTS | {"path": "orders.xlsx"})
    assert rows_of(read_dataset(spec, set_aside_to=Storage(str(tmp_path)))) == EXPECTED
    assert pl.read_csv(tmp_path / "set-aside.csv")["row"].to_list() == [9]


def test_sheets_with_the_same_columns_need_a_choice(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "orders.xlsx") as book:
        TYPED.head(2).write_excel(book, "March")
        TYPED.tail(1).write_excel(book, "April")
    with pytest.raises(InputError, match=r"March, April. Choose one with `sheet`"):
        read(tmp_path, EVENTS | {"path": "orders.xlsx"})
    assert (
        rows_of(read(tmp_path, EVENTS | {"path": "orders.xlsx", "sheet": "April"})) == EXPECTED[2:]
    )


@pytest.mark.parametrize("path", ["daily", "daily/**/day*", "daily/"])
def test_daily_files_in_any_format_and_column_order(tmp_path, path):
    folder = tmp_path / "my [exports]"
    (daily := folder / "daily" / "2024").mkdir(parents=True)
    (daily / "day1.csv").write_text(HEADER + LINES[0], encoding="utf-8")
    TYPED[1].select(TYPED.columns[::-1]).write_parquet(daily / "day2.parquet")
    TYPED[2].cast({"item": pl.Float64}).write_ndjson(daily / "day3.jsonl")
    (daily / "day4.csv").write_text(HEADER)
    (daily / "day5.csv").touch()
    for other in ("_SUCCESS", ".day1.csv", "README.txt"):
        (daily / other).write_text("not a table")
    assert rows_of(read(folder, EVENTS | {"path": path})) == EXPECTED


def test_partition_folders_are_columns(tmp_path):
    TYPED.write_parquet(tmp_path / "orders", partition_by="item")
    for file in tmp_path.rglob("*.parquet"):
        pl.read_parquet(file).drop("item").write_parquet(file)
    assert rows_of(read(tmp_path, EVENTS | {"path": "orders"})) == EXPECTED


def test_object_store_urls(tmp_path):
    bucket = f"memory://{uuid.uuid4().hex}"
    for day, line in enumerate(LINES):
        fsspec.filesystem("memory").pipe(f"{bucket}/orders/{day}.csv", (HEADER + line).encode())
    for path in ("orders", "orders/*.csv"):
        assert rows_of(read(tmp_path, EVENTS | {"path": f"{bucket}/{path}"})) == EXPECTED


def test_messages_leave_out_a_urls_secrets(tmp_path):
    with pytest.raises(InputError, match=r"no file at memory://bucket/orders.csv\.$"):
        read(tmp_path, {"path": "memory://key:hunter2@bucket/orders.csv?signature=hunter2"})


@pytest.mark.parametrize(
    "frame",
    [
        TYPED,
        TYPED.cast({"user_id": pl.Categorical, "total": pl.Decimal(8, 2)}),
        TYPED.to_pandas(),
        TYPED.to_pandas().set_index("time").astype({"item": float, "user_id": "category"}),
        TYPED.to_pandas().assign(user_id=pd.Series(["007", 7, "u3"])),
    ],
)
def test_frames_stand_in_for_files(tmp_path, frame):
    reading = read_dataset(spec_in(tmp_path, EVENTS), frames={"orders.csv": frame})
    assert rows_of(reading) == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "orders.csv is empty"),
        (HEADER, "orders.csv has no rows"),
        (
            CLEAN.replace("total", "totals"),
            "`total` in orders.csv, which `events.value` names. Did",
        ),
        (CLEAN.replace("lon", "lat"), "columns 4 and 5 could each be `lat`"),
        (CLEAN.replace('beans"', "beans"), "a quote that does not close"),
        (b"PAR1 cut short", "orders.csv is damaged"),
        (b"PK\x03\x04 cut short", "orders.csv is damaged"),
        ('{"user_id": 1}\n{"user_', "orders.csv is damaged"),
        (b"\x81\x8d\x00\xd8\xff", "set `events.encoding`"),
    ],
)
def test_unusable_files_are_explained(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_file(tmp_path, content)


def test_a_missing_or_cut_file_is_explained(tmp_path):
    with pytest.raises(InputError, match=r"order.csv.gz is damaged"):
        read_file(tmp_path, gzip.compress(CLEAN.encode())[:-20], "order.csv.gz")
    with pytest.raises(InputError, match=r"no file at orders.csv. Did you mean `order.csv.gz`"):
        read(tmp_path)


def test_a_daily_file_that_lacks_a_column_is_named(tmp_path):
    (tmp_path / "1.csv").write_text(CLEAN, encoding="utf-8")
    TYPED.drop("total").write_csv(tmp_path / "2.csv")
    with pytest.raises(InputError, match=r"2.csv has no column `total`, though other files have"):
        read(tmp_path, EVENTS | {"path": "*.csv"})


def test_other_tables_allow_no_faults(tmp_path):
    (tmp_path / "requests.csv").write_text("User ID;lat\n007;40,7\n8;north\n9;41\n")
    table = read_table(tmp_path / "requests.csv", ["user_id"], ["lat", "query"])
    assert table.ids("user_id").to_list() == ["007", "8", "9"]
    assert "query" not in table
    with pytest.raises(InputError, match="row 3: `lat` is `north`, which is not a number"):
        table.numbers("lat")


def test_threads_and_blocks_change_nothing(simulation, tmp_path, monkeypatch):
    monkeypatch.setattr(side_by_side, "_WORTH_THREADS", 0)
    monkeypatch.setattr(text, "_BLOCK", 50_000)
    reading = read_dataset(Spec.load(simulation.write(tmp_path, "csv")))
    assert reading.dataset.events.equals(simulation.dataset().events)
