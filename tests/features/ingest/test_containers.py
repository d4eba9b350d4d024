"""Archives, folders and JSON documents give their tables, and what is too large is refused."""

import bz2
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import zipfile
from datetime import UTC, datetime

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import orc

from tests.features.ingest.exports import orders, read
from twotower_core.errors import InputError

CSV = orders(item="abc").encode()
RECORDS = [{"user": f"u{at}", "item": item, "time": "2024-03-04"} for at, item in enumerate("abc")]


def zipped(**files):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return content.getvalue()


def tarred(name, data):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def written(write):
    write(pl.DataFrame(RECORDS), content := io.BytesIO())
    return content.getvalue()


def read_bytes(folder, content, **events):
    (folder / "export").write_bytes(content.encode() if isinstance(content, str) else content)
    return read(folder, {"path": "export"} | events)


FORMS = {
    "gzip": gzip.compress(CSV),
    "bz2": bz2.compress(CSV),
    "xz": lzma.compress(CSV),
    "zstd": pa.compress(CSV, "zstd", asbytes=True),
    "lz4": pa.compress(CSV, "lz4", asbytes=True),
    "zip": zipped(**{"orders.csv": CSV, "__MACOSX/._orders.csv": b"\0\5"}),
    "tar": tarred("a/orders.csv", CSV),
    "zipped parquet": zipped(orders=written(pl.DataFrame.write_parquet)),
    "arrow": written(pl.DataFrame.write_ipc),
    "avro": written(pl.DataFrame.write_avro),
    "orc": written(lambda frame, file: orc.write_table(frame.to_arrow(), file)),
    "wrapped list": json.dumps({"page": 1, "tags": [], "data": {"orders": RECORDS}}, indent=2),
    "records one after another": "".join(json.dumps(each, indent=1) for each in RECORDS),
    "pandas' json": pl.DataFrame(RECORDS).to_pandas().to_json(),
    "keys that are data": "\n".join(
        json.dumps(each | {"cart": {f"{each['user']}-{at}": 1 for at in range(150)}})
        for each in RECORDS
    ),
    "nan": "\n".join(json.dumps(each | {"tip": float("nan")}) for each in RECORDS),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_file_is_told_by_its_content(tmp_path, form):
    reading = read_bytes(tmp_path, FORMS[form])
    assert reading.dataset.events["item"].to_list() == ["a", "b", "c"]
    assert not reading.summary.warnings


def test_geojson_is_a_catalogue_with_places(tmp_path):
    point = {"type": "Point", "coordinates": [13.4, 52.5]}
    stores = [{"type": "Feature", "geometry": point, "properties": {"id": each}} for each in "abc"]
    (tmp_path / "s.json").write_text(json.dumps({"type": "FeatureCollection", "features": stores}))
    (tmp_path / "orders.csv").write_bytes(CSV)
    location = dict.fromkeys(["lat", "lon"], "geometry.coordinates")
    items = {"path": "s.json", "id": "properties.id", "location": location}
    assert read(tmp_path, items=items).dataset.items.select("lat", "lon").row(0) == (52.5, 13.4)


def test_a_file_with_no_header_needs_its_names(tmp_path):
    content = CSV.partition(b"\n")[2]
    with pytest.raises(InputError, match="list the names of its columns in `header`"):
        read_bytes(tmp_path, content)
    with pytest.raises(InputError, match="`header` has 2 names"):
        read_bytes(tmp_path, content, header=["user", "item"])
    assert read_bytes(tmp_path, content, header=["user", "item", "time"]).summary.events == 3


def test_a_folder_gives_every_table_and_names_the_rest(tmp_path):
    (folder := tmp_path / "orders").mkdir()
    files = {
        "1.csv": orders(item="a").encode(),
        "2.txt": orders(item="b").encode(),
        "3.zip": zipped(**{"3.csv": orders(item="c")}),
        "4.json": json.dumps([RECORDS[0] | {"item": "d"}]).encode(),
        "1.csv.bak": orders(item="e").encode(),
        "manifest.json": b'{"files": 4}',
    }
    for name, content in files.items():
        (folder / name).write_bytes(content)
    reading = read(tmp_path, {"path": "orders"})
    assert reading.dataset.items["id"].to_list() == ["a", "b", "c", "d"]
    assert "orders/1.csv.bak, orders/manifest.json" in reading.summary.warnings[0]


def test_a_json_part_may_omit_a_key_that_it_has_no_value_for(tmp_path):
    (tmp_path / "1.jsonl").write_text(json.dumps(RECORDS[0] | {"total": 5}))
    (tmp_path / "2.jsonl").write_text(json.dumps(RECORDS[1]))
    events = read(tmp_path, {"path": "*.jsonl", "value": "total"}).dataset.events
    assert events["value"].to_list() == [5, None]


def test_hives_folder_names_are_unescaped(tmp_path):
    for at, city in enumerate(["New%20York", "__HIVE_DEFAULT_PARTITION__"]):
        (folder := tmp_path / "orders" / f"city={city}").mkdir(parents=True)
        pl.DataFrame(RECORDS[at : at + 1]).write_parquet(folder / "part.parquet")
    events = read(tmp_path, {"path": "orders", "features": {"city": "category"}}).dataset.events
    assert events["context.city"].to_list() == ["New York", None]


def test_sparks_times_are_instants_and_binary_ids_are_text(tmp_path):
    time = datetime(2024, 3, 4, 17, tzinfo=UTC)
    table = pa.table({"user": [b"ann"], "item": ["é".encode()], "time": [time]})
    pq.write_table(
        table, tmp_path / "o.parquet", use_deprecated_int96_timestamps=True, store_schema=False
    )
    events = read(tmp_path, {"path": "o.parquet"}, timezone="Asia/Tokyo").dataset.events
    assert events.row(0)[:3] == ("ann", "é", time)


def test_a_zone_may_be_any_offset(tmp_path):
    time = datetime(2024, 3, 4, 17, tzinfo=UTC)
    times = pa.array([time], pa.timestamp("ms", "+05:30"))
    pq.write_table(pa.table({"user": ["u"], "item": ["a"], "time": times}), tmp_path / "o.parquet")
    assert read(tmp_path, {"path": "o.parquet"}).summary.first_event == time


def test_a_workbooks_long_ids_are_exact_or_refused(tmp_path):
    ids = pl.DataFrame(RECORDS).with_columns(user=pl.int_range(3) + 1234567890123456789)
    ids.cast({"user": pl.String}).write_excel(tmp_path / "o.xlsx")
    assert read(tmp_path, {"path": "o.xlsx"}).summary.users == 3
    ids.cast({"user": pl.Float64}).write_excel(tmp_path / "o.xlsx")
    with pytest.raises(InputError, match="an id that lost digits"):
        read(tmp_path, {"path": "o.xlsx"})


@pytest.mark.parametrize(
    ("content", "events", "message"),
    [
        (lambda: b"%PDF-1.7", {}, "is a PDF document"),
        (lambda: CSV, {"sql": "select 1"}, "`events.sql` is for a database"),
        (lambda: CSV, {"sheet": "March"}, "`events.sheet` is for a workbook"),
        (lambda: "user,item,time" + ",x" * 20_000, {}, "columns, over the limit of 20,000"),
        (lambda: orders(item=["x" * 1_000_001]), {}, "row 2: `item` is longer than 1,000,000"),
        (lambda: zipped(a=zipped(b=zipped(c=CSV))), {}, "an archive inside others"),
        (lambda: zipped(a=b"\n" * 33_000_000), {}, "unpacks to over 250 times its size"),
        (lambda: json.dumps(RECORDS[0] | {"lines": RECORDS}), {}, "could be one row"),
        (lambda: orders(item=["[[1, 2], [3, 1]]"]), {}, "holds lists of lists"),
        (lambda: json.dumps({"paid": RECORDS, "lost": RECORDS}), {}, "lists `paid` and `lost`"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, events, message):
    with pytest.raises(InputError, match=message):
        read_bytes(tmp_path, content(), **events)


PEAK = """
import pathlib, resource, sys
from tests.features.ingest.exports import read
try:
    read(pathlib.Path(sys.argv[1]), {"path": "orders.gz"})
except Exception as error:
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024, error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="Other systems count memory in other units.")
def test_gzipped_blank_lines_are_refused_in_little_memory(tmp_path):
    (tmp_path / "orders.gz").write_bytes(gzip.compress(CSV) + gzip.compress(b"\n" * 10**7) * 1000)
    # A shell in between, as a process starts with the peak of the one that it is forked from.
    command = ["sh", "-c", '"$@"; true', "-", sys.executable, "-c", PEAK, tmp_path]
    megabytes, message = subprocess.check_output(command, text=True).split(" ", 1)
    assert "unpacks to over 250 times its size" in message
    assert int(megabytes) < 1000
