"""The stored suites, and the expectations that a user adds to them."""

import json
import re

import polars as pl
import pytest
import yaml

from tests.features.validation.series import edited, events, market
from tests.services import ROOT
from twotower_core.errors import InputError

pytestmark = pytest.mark.slow


def add(series, suite, kind, **kwargs):
    file = series.state / "gx" / "expectations" / f"{suite}.json"
    content = json.loads(file.read_text()) if file.exists() else {"expectations": []}
    content["expectations"].append({"type": kind, "kwargs": kwargs})
    file.write_text(json.dumps(content))
    return file


def test_the_expectation_in_the_docs_is_kept_run_and_not_waived(series):
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/your-data.md").read_text(), re.DOTALL)
    exec(code.replace(".twotower/state/eats", str(series.state)), {})

    series.run(edited(events={"kind": None}))
    (check,) = [check for check in series.run().checks if check.name == "ratings are 0 to 5"]
    assert (check.table, check.passed) == ("items", True)
    items = market().items.with_columns(
        rating=pl.col("rating").replace(market().items["rating"].max(), 6)
    )
    with pytest.raises(InputError, match=r"(?s)items: ratings are 0 to 5: \d+ of .*does not waive"):
        series.check(items=items, accept_changes=True)
    series.check(edited(items={"features": {}}), set_aside=False)


def test_an_added_expectation_sees_every_row_and_quotes_no_id(series):
    rows, user = events().height, events()["customer_id"][0]
    add(series, "events", "expect_table_row_count_to_equal", value=rows)
    assert series.check().checks[-1].detail == f"found {rows:,}"
    add(series, "events", "expect_column_values_to_not_be_in_set", column="user", value_set=[user])
    add(
        series,
        "events",
        "expect_column_distinct_values_to_be_in_set",
        column="user",
        value_set=["a"],
    )
    with pytest.raises(InputError, match=rf"(?s)of {rows:,} rows differ.*it does not hold") as stop:
        series.check()
    assert user not in str(stop.value)


@pytest.mark.parametrize(
    ("suite", "kind", "kwargs", "message"),
    [
        ("items", "expect_miracles", {}, r"Expectation 4 of .*items.json is not valid"),
        ("items", "expect_column_values_to_be_null", {"colum": "id"}, "is not valid"),
        ("items", "expect_column_values_to_be_null", {"column": "rating"}, "mean `item.rating`"),
        (
            "users",
            "expect_column_mean_to_be_between",
            {"column": "id", "min_value": 1},
            "cannot be run",
        ),
        ("stores", "expect_column_to_exist", {"column": "id"}, "would never be run"),
        ("changes", "expect_column_to_exist", {"column": "id"}, "would never be run"),
    ],
)
def test_a_broken_expectation_is_an_error(series, suite, kind, kwargs, message):
    add(series, suite, kind, **kwargs)
    with pytest.raises(InputError, match=message) as stop:
        series.check(accept_changes=True)
    assert not any(user in str(stop.value) for user in market().users["customer_id"])


def test_a_damaged_suite_is_an_error(series):
    (series.state / "gx/expectations/users.json").write_text('{"expectations": [,]}')
    with pytest.raises(InputError, match=r"users\.json is not valid JSON.*line 1"):
        series.check()


def test_an_edited_expectation_of_ours_becomes_the_users(series):
    file = series.state / "gx/expectations/items.json"
    file.write_text(file.read_text().replace("-90.0", "-80.0"))
    for _ in range(2):
        series.run()
    entries = json.loads(file.read_text())["expectations"]
    assert [each["kwargs"].get("min_value") for each in entries] == [None, -90, -180, -80]
    assert len({each["id"] for each in entries}) == 4


def test_checking_writes_only_the_rows_set_aside(series):
    def files():
        return {file: file.read_bytes() for file in series.state.rglob("*") if file.is_file()}

    (series.state / "set-aside.csv").unlink()
    before = files()
    series.check(events=events(0, 61), set_aside=False)
    assert files() == before
    series.check(events=events(0, 61))
    assert files() == before | {series.state / "set-aside.csv": b"table,file,row,reason\n"}


def test_the_project_is_private(series):
    config = yaml.safe_load((series.state / "gx/great_expectations.yml").read_text())
    assert (config["analytics_enabled"], config.get("data_docs_sites") or {}) == (False, {})
