"""Great Expectations checks a dataset, on its own and against the last one that passed.

Reading has dealt with single rows. What is left is an export that is broken as a whole.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import UTC, date, datetime
from math import ceil
from typing import Any, Self

import polars as pl
from pydantic import BaseModel

from twotower_core.data.dataset import Dataset
from twotower_core.errors import InputError
from twotower_core.spec import Spec, tables

_SAMPLE = 50_000  # Great Expectations takes seconds for a million rows, and shares need far fewer.
_KEPT = 0.75  # Of the previous export's rows.
_KEPT_ON_SHARED_DAYS = 0.9
_STILL_FILLED = 0.5  # Of the previous share of a column's cells.
_FILLED_IN_NEW_EVENTS = 0.1
_ENOUGH_CELLS = 10  # With fewer to be expected, an empty stretch may be chance.
_RARE = 0.02  # A column or a kind as rare as this may come and go.

# The optional columns of a `Dataset`, with the spec key that fills each.
_OPTIONAL = {
    **{key: key for key in ("session", "value", "query", "group")},
    **{key: key for key in ("label", "radius_km", "available", "hours", "groups")},
    "lat": "location",
    "listed_from": "listed",
}


class ExportProfile(BaseModel):
    """What the next export is compared with."""

    daily_events: dict[date, int]
    last_event: datetime
    kinds: list[str]  # The common ones.
    rows: dict[str, int]  # By table.
    filled: dict[str, dict[str, float]]  # By table and column: the share of cells with a value.

    @classmethod
    def of(cls, dataset: Dataset) -> Self:
        events, frames = dataset.events, _tables(dataset)
        kinds = events["kind"].value_counts(normalize=True, name="share")
        return cls(
            daily_events=dict(events["time"].dt.date().value_counts().sort("time").rows()),
            last_event=events.select(pl.max("time")).item(),
            kinds=sorted(kinds.filter(pl.col("share") >= _RARE)["kind"]),
            rows={name: table.height for name, table in frames.items()},
            filled={
                name: {each.name: each.count() / len(each) for each in table if each.count()}
                for name, table in frames.items()
            },
        )


class Check(BaseModel):
    table: str
    name: str
    passed: bool
    detail: str


class Validation(BaseModel):
    checks: list[Check]
    profile: ExportProfile  # After a backfill it is still the previous one.

    def raise_if_failed(self) -> None:
        if failed := [check for check in self.checks if not check.passed]:
            lines = "".join(f"\n  {each.table}: {each.name}: {each.detail}" for each in failed)
            raise InputError(
                f"The export looks broken. These checks failed:{lines}\n"
                "Export it again, or pass --accept-changes if the change is meant."
            )


@dataclass(frozen=True)
class _Expected:
    table: str
    name: str
    rows: pl.DataFrame  # A sample of the table, or a summary of it.
    expectation: str  # The name of its class, after `ExpectColumn`.
    arguments: dict[str, Any]
    detail: str = "{unexpected_count:,} of {element_count:,} rows differ"  # From the result.


def validate(
    spec: Spec, dataset: Dataset, previous: ExportProfile | None, *, cutoff: datetime | None = None
) -> Validation:
    """`cutoff` is the one that the dataset was read with: what lies after it is not missed."""
    profile = ExportProfile.of(dataset)
    samples = {name: _sample(table) for name, table in _tables(dataset).items()}
    expected = list(_soundness(spec, samples))
    if previous is None:
        return Validation(checks=_run(expected), profile=profile)

    for table in ("items", "users"):
        if section := getattr(spec, table):
            expected.append(_size(table, profile, previous))
            expected += _filled(table, section, samples[table], previous, _STILL_FILLED)
    if cutoff and cutoff <= previous.last_event:
        expected.append(_shared_days(profile, previous, cutoff.astimezone(UTC).date()))
        return Validation(checks=_run(expected), profile=previous)

    expected += [_size("events", profile, previous), _shared_days(profile, previous, date.max)]
    expected += _filled("events", spec.events, samples["events"], previous, _STILL_FILLED)
    new = _sample(dataset.events.filter(pl.col("time") > previous.last_event))
    for each in _filled("events", spec.events, new, previous, _FILLED_IN_NEW_EVENTS):
        if each.arguments["min_value"] * new.height >= _ENOUGH_CELLS:
            expected.append(replace(each, table="new events"))
    if spec.events.kind:
        expected += _kinds(spec, samples["events"], previous)
    return Validation(checks=_run(expected), profile=profile)


def _tables(dataset: Dataset) -> dict[str, pl.DataFrame]:
    return {"events": dataset.events, "items": dataset.items, "users": dataset.users}


def _sample(table: pl.DataFrame) -> pl.DataFrame:
    sample = table.sample(_SAMPLE, seed=0) if table.height > _SAMPLE else table
    return sample.with_columns(pl.selectors.list().list.len())


def _soundness(spec: Spec, samples: dict[str, pl.DataFrame]) -> Iterator[_Expected]:
    """What the steps after this one rely on."""

    def expect(table: str, name: str, expectation: str, **arguments: Any) -> _Expected:
        return _Expected(table, name, samples[table], expectation, arguments)

    for column in ("user", "item", "time"):
        yield expect("events", f"every {column} is given", "ValuesToNotBeNull", column=column)
    kinds = list(spec.events.weights)
    yield expect(
        "events", "every kind has a weight", "ValuesToBeInSet", column="kind", value_set=kinds
    )
    yield expect("items", "ids are distinct", "ValuesToBeUnique", column="id")
    for table in ("events", "items"):
        for column, limit in (("lat", 90), ("lon", 180)):
            if samples[table][column].count():
                bounds = {"column": column, "min_value": -limit, "max_value": limit}
                yield expect(table, f"`{column}` is in degrees", "ValuesToBeBetween", **bounds)


def _size(table: str, profile: ExportProfile, previous: ExportProfile) -> _Expected:
    now, before = [profile.rows[table]], previous.rows[table]
    return _at_least(table, "the table has not shrunk", now, before, _KEPT)


def _shared_days(profile: ExportProfile, previous: ExportProfile, end: date) -> _Expected:
    """A rolling window drops old days, so days are compared only from the new export's second."""
    first = min(profile.daily_events)
    days = [day for day in previous.daily_events if first < day < end]
    now = [profile.daily_events.get(day, 0) for day in days]
    before = sum(previous.daily_events[day] for day in days)
    name = "the days of the previous export are still there"
    return _at_least("events", name, now or [0], before, _KEPT_ON_SHARED_DAYS)


def _at_least(table: str, name: str, counts: list[int], before: int, share: float) -> _Expected:
    least = ceil(share * before)
    detail = f"found {{observed_value:,}} rows, and expected at least {least:,} of {before:,}"
    arguments = {"column": "rows", "min_value": least}
    return _Expected(
        table, name, pl.DataFrame({"rows": counts}), "SumToBeBetween", arguments, detail
    )


def _filled(
    table: str, section: tables.Table, rows: pl.DataFrame, previous: ExportProfile, kept: float
) -> Iterator[_Expected]:
    """For the columns that the spec still names."""
    named = [column for column, key in _OPTIONAL.items() if getattr(section, key, None)]
    for column in [*named, *section.feature_columns]:
        if (share := previous.filled[table].get(column, 0)) >= _RARE:
            yield _Expected(
                table,
                f"`{column}` has not gone empty",
                rows,
                "ProportionOfNonNullValuesToBeBetween",
                {"column": column, "min_value": kept * share},
                f"found {{observed_value:.0%}} filled, and it was {share:.0%}",
            )


def _kinds(spec: Spec, events: pl.DataFrame, previous: ExportProfile) -> Iterator[_Expected]:
    for kind in previous.kinds:
        if kind in spec.events.weights:
            yield _Expected(
                "events",
                f"the kind `{kind}` has not vanished",
                events,
                "DistinctValuesToContainSet",
                {"column": "kind", "value_set": [kind]},
                "it was a common kind",
            )


def _run(expected: list[_Expected]) -> list[Check]:
    import great_expectations as gx  # This takes seconds, and `ExportProfile` has other users.
    from great_expectations.data_context.types.base import ProgressBarsConfig

    context = gx.get_context(mode="ephemeral")
    context.variables.progress_bars = ProgressBarsConfig(globally=False)
    asset = context.data_sources.add_pandas("tables").add_dataframe_asset("column")
    whole = asset.add_batch_definition_whole_dataframe("whole")
    checks = []
    for each in expected:
        column = each.rows[each.arguments["column"]].to_frame().to_pandas()
        expectation = getattr(gx.expectations, f"ExpectColumn{each.expectation}")(**each.arguments)
        outcome = whole.get_batch({"dataframe": column}).validate(expectation)
        detail = each.detail.format_map(outcome.result)
        checks.append(
            Check(table=each.table, name=each.name, passed=outcome.success, detail=detail)
        )
    return checks
