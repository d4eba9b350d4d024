"""A broken export stops at validation, and an honest change does not."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl
import pytest

from tests.features.ingest.exports import spec_in
from twotower_core.data.dataset import Dataset
from twotower_core.errors import InputError
from twotower_features.validation.checks import ExportProfile, validate

pytestmark = pytest.mark.slow

START = datetime(2024, 1, 1, tzinfo=UTC)
SPEC = spec_in(
    Path(),
    {"value": "total", "kind": {"column": "action", "weights": {"click": 0.2, "order": 1}}},
    {"features": {"dishes": "tags"}},
)


def day(number):
    return START + timedelta(days=number)


def export(first_day=0, last_day=60):
    """An event each hour."""
    hour = pl.int_range(24 * first_day, 24 * last_day)
    events = pl.select(
        user=hour % 50,
        item=hour % 20,
        time=START + pl.duration(hours=hour),
        kind=pl.when(hour % 3 == 0).then(pl.lit("order")).otherwise(pl.lit("click")),
        value=10,
    )
    return Dataset.of(SPEC, events, pl.DataFrame({"id": range(40), "item.dishes": [["pie"]] * 40}))


def changed(dataset, table, *columns, **named):
    return replace(dataset, **{table: getattr(dataset, table).with_columns(*columns, **named)})


PREVIOUS = ExportProfile.model_validate_json(ExportProfile.of(export()).model_dump_json())


@pytest.mark.parametrize(
    "dataset",
    [export(), export(0, 90), export(7, 67), export(100, 160)],
    ids=["same", "grown", "rolled", "rolled far"],
)
def test_honest_exports_pass(dataset):
    validation = validate(SPEC, dataset, PREVIOUS)
    validation.raise_if_failed()
    assert validation.profile == ExportProfile.of(dataset)


@pytest.mark.parametrize("first_day", [0, 7])
def test_a_backfill_passes_and_keeps_the_newer_profile(first_day):
    validation = validate(SPEC, export(first_day, 12), PREVIOUS, cutoff=day(12))
    validation.raise_if_failed()
    assert validation.profile == PREVIOUS


BROKEN = {
    "every other row": (
        replace(export(), events=export().events[::2]),
        "found 720 rows, and expected at least 1,080 of 1,440",
    ),
    "cut short": (export(0, 30), "events: the table has not shrunk"),
    "older half lost": (export(30, 60), "events: the table has not shrunk"),
    "a gap that growth hides": (
        replace(
            export(),
            events=export(0, 90).events.filter(~pl.col("time").is_between(day(20), day(40))),
        ),
        "days of the previous export",
    ),
    "empty column": (
        changed(export(), "events", value=pl.lit(None, pl.Float64)),
        "`value` has not gone",
    ),
    "column empty of late": (
        changed(export(0, 67), "events", pl.when(pl.col("time") < day(60)).then("value")),
        "new events: `value` has not gone empty",
    ),
    "empty feature": (
        changed(export(), "items", pl.when(False).then("item.dishes")),
        "items: `item.dishes` has not gone empty: found 0%",
    ),
    "lost kind": (
        changed(export(), "events", kind=pl.lit("order")),
        "the kind `click` has not vanished",
    ),
    "shrunken catalogue": (replace(export(), items=export().items.head(20)), "items: .* found 20"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_exports_stop(fault):
    dataset, message = BROKEN[fault]
    with pytest.raises(InputError, match=message):
        validate(SPEC, dataset, PREVIOUS).raise_if_failed()
    validate(SPEC, dataset, None).raise_if_failed()


def test_a_column_that_the_spec_no_longer_names_is_not_missed():
    dataset, _ = BROKEN["empty column"]
    spec = SPEC.model_copy(update={"events": SPEC.events.model_copy(update={"value": None})})
    validate(spec, dataset, PREVIOUS).raise_if_failed()


def test_a_backfill_with_half_the_rows_stops():
    dataset = replace(export(), events=export(0, 12).events[::2])
    with pytest.raises(InputError, match="days of the previous export"):
        validate(SPEC, dataset, PREVIOUS, cutoff=day(12)).raise_if_failed()


def test_an_unsound_dataset_fails_without_a_previous_export():
    dataset = changed(export(), "items", id=pl.lit("a"), lat=pl.lit(205.2))
    failed = [check.name for check in validate(SPEC, dataset, None).checks if not check.passed]
    assert failed == ["ids are distinct", "`lat` is in degrees"]
