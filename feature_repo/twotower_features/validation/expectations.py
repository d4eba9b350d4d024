"""Running expectations with Great Expectations: on the tables, and on the measures."""

import re
from collections.abc import Iterator, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import polars as pl

from twotower_core.errors import InputError, suggestion
from twotower_core.spec import Spec
from twotower_features.ingest.sources.complaints import without_cells
from twotower_features.store.market import StoredMarket
from twotower_features.user_ranges import EVERYONE
from twotower_features.validation.checks import Check
from twotower_features.validation.measures import Measure
from twotower_features.validation.suites import CHANGES, TABLES, AddedExpectation, Entry, entry_of

if TYPE_CHECKING:
    from great_expectations.core import ExpectationValidationResult as Result
    from great_expectations.expectations.expectation import Expectation

_ROW_BY_ROW = re.compile(
    r"expect_column_(pair_values_.*|value_lengths_.*"
    r"|values_to_(not_)?(be_null|be_between|be_in_set|match_.*))"
)


class ExpectationRunner:
    """Turns expectations into checks, and collects ours as `suites`. No check quotes a cell."""

    def __init__(self) -> None:
        import great_expectations as gx  # This takes seconds, and most commands do not validate.
        from great_expectations.data_context.types.base import ProgressBarsConfig

        context = gx.get_context(mode="ephemeral")
        context.variables.progress_bars = ProgressBarsConfig(globally=False)
        asset = context.data_sources.add_pandas("tables").add_dataframe_asset("table")
        self._whole = asset.add_batch_definition_whole_dataframe("whole")
        self.suites: dict[str, list[Entry]] = {name: [] for name in (*TABLES, CHANGES)}

    def soundness(self, spec: Spec, samples: dict[str, pl.DataFrame]) -> Iterator[Check]:
        """What later steps rely on. Reading has seen to it, so a sample is enough."""
        for table, expectations in _sound(spec, samples).items():
            results = self._run_ours(table, samples[table], expectations)
            for expectation, result in zip(expectations, results, strict=True):
                yield _check(table, str(expectation.description), result)

    def measures(self, measures: Sequence[Measure]) -> Iterator[Check]:
        """The measures against their limits, as the columns of a table with one row."""
        from great_expectations.expectations import ExpectColumnMaxToBeBetween

        by_column = {f"{each.table}: {each.name}": each for each in measures}
        row = pl.DataFrame({column: [float(each.value)] for column, each in by_column.items()})
        expectations = [
            ExpectColumnMaxToBeBetween(column=column, min_value=each.least, max_value=each.most)
            for column, each in by_column.items()
        ]
        results = self._run_ours(CHANGES, row, expectations)
        for each, result in zip(by_column.values(), results, strict=True):
            passed = bool(result.success)
            yield Check(table=each.table, name=each.name, passed=passed, detail=each.detail)

    def added(self, added: AddedExpectation, market: StoredMarket) -> Check:
        """One of the user's expectations, on the whole table. Raises if it cannot be run.

        One that judges each row on its own goes shard by shard. Any other needs its columns whole.
        """
        expectation, users = added.expectation, market.tables.users
        read, shards = {
            "events": (market.events, market.shards),
            "users": (market.profiles, [each.users for each in users.shards] if users else []),
            "items": (lambda _: market.items, []),
        }[added.table]
        tables = map(read, shards or [EVERYONE])
        named = ", ".join(f"`{name}`" for name in _columns(expectation))
        name = expectation.description or f"{expectation.expectation_type} {named}".strip()
        if len(shards) < 2 or not _is_row_by_row(expectation):
            whole = pl.concat(_needed(_with_columns(added, each), [expectation]) for each in tables)
            return _check(added.table, name, self._run_added(added, whole))
        results = [self._run_added(added, _with_columns(added, each)) for each in tables]
        differ, rows, missing = (
            sum(each.result.get(f"{figure}_count") or 0 for each in results)
            for figure in ("unexpected", "element", "missing")
        )
        passed = rows - missing - differ >= getattr(expectation, "mostly", 1) * (rows - missing)
        detail = f"{differ:,} of {rows:,} rows differ"
        return Check(table=added.table, name=name, passed=passed, detail=detail, waivable=False)

    def _run_added(self, added: AddedExpectation, table: pl.DataFrame) -> Result:
        expectation = added.expectation
        try:
            result: Result = self._batch(table, [expectation]).validate(
                expectation, expectation_parameters=added.parameters
            )
            problem = _exception_in(result)
        except Exception as error:  # An expectation can be any code.
            problem = str(error) or type(error).__name__
        if problem:
            raise InputError(
                f"{added.place} cannot be run: {without_cells(problem)}. Correct or remove it."
            )
        return result

    def _run_ours(
        self, suite: str, table: pl.DataFrame, expectations: Sequence[Expectation]
    ) -> list[Result]:
        """The results in the order of the expectations, which GX does not keep."""
        from great_expectations import ExpectationSuite

        if not expectations:
            return []
        self.suites[suite] += map(entry_of, expectations)
        numbered = [each.copy(update={"meta": {"at": at}}) for at, each in enumerate(expectations)]
        outcome = self._batch(table, numbered).validate(ExpectationSuite(suite, numbered))
        return sorted(outcome.results, key=lambda result: result.expectation_config.meta["at"])

    def _batch(self, table: pl.DataFrame, expectations: Sequence[Expectation]) -> Any:
        return self._whole.get_batch({"dataframe": _needed(table, expectations).to_pandas()})


def _needed(table: pl.DataFrame, expectations: Sequence[Expectation]) -> pl.DataFrame:
    """The columns that some expectations need, since pandas is slow to take the others."""
    if all(_columns(each) and not getattr(each, "row_condition", None) for each in expectations):
        return table.select(sorted({name for each in expectations for name in _columns(each)}))
    return table


def _with_columns(added: AddedExpectation, table: pl.DataFrame) -> pl.DataFrame:
    """The table, or an `InputError` if it lacks a column that an expectation names."""
    if unknown := [name for name in _columns(added.expectation) if name not in table]:
        raise InputError(
            f"{added.place} names the column `{unknown[0]}`, which `{added.table}` lacks."
            f"{suggestion(unknown[0], table.columns)} It has {', '.join(table.columns)}."
        )
    return table


def _is_row_by_row(expectation: Expectation) -> bool:
    is_plain = isinstance(getattr(expectation, "mostly", 1), Real)
    has_counts = "BOOLEAN_ONLY" not in str(expectation.result_format)
    return is_plain and has_counts and bool(_ROW_BY_ROW.fullmatch(expectation.expectation_type))


def _sound(spec: Spec, samples: dict[str, pl.DataFrame]) -> dict[str, list[Expectation]]:
    from great_expectations import expectations as gxe

    events: list[Expectation] = [
        gxe.ExpectColumnValuesToNotBeNull(column=name, description=f"every {name} is given")
        for name in ("user", "item", "time")
    ]
    events.append(
        gxe.ExpectColumnValuesToBeInSet(
            column="kind", value_set=[*spec.events.weights], description="every kind has a weight"
        )
    )
    distinct = gxe.ExpectColumnValuesToBeUnique(column="id", description="ids are distinct")
    sound: dict[str, list[Expectation]] = {"events": events, "items": [distinct]}
    for table, expectations in sound.items():
        expectations += [
            gxe.ExpectColumnValuesToBeBetween(
                column=name, min_value=-most, max_value=most, description=f"`{name}` is in degrees"
            )
            for name, most in (("lat", 90), ("lon", 180))
            if samples[table][name].count()
        ]
    return sound


def _columns(expectation: Expectation) -> list[str]:
    named = [getattr(expectation, key, None) for key in ("column", "column_A", "column_B")]
    if expectation.expectation_type == "expect_column_to_exist":  # It asks about the table.
        return []
    return [*filter(None, named), *(getattr(expectation, "column_list", None) or ())]


def _exception_in(result: Result) -> str | None:
    """What GX caught. It files that under each metric, or under none."""
    info = result.exception_info or {}
    for each in [info] if "raised_exception" in info else info.values():
        if each["raised_exception"]:
            return str(each["exception_message"]) or "it raised an exception"
    return None


def _check(table: str, name: str, result: Result) -> Check:
    found = result.result
    if None not in (found.get("unexpected_count"), found.get("element_count")):
        detail = f"{found['unexpected_count']:,} of {found['element_count']:,} rows differ"
    elif isinstance(observed := found.get("observed_value"), Real):
        detail = f"found {float(observed):,.10g}"
    else:  # Values may be users' ids.
        detail = "it holds" if result.success else "it does not hold"
    passed = bool(result.success)
    return Check(table=table, name=name, passed=passed, detail=detail, waivable=False)
