"""`where`: an SQL condition, run by a DuckDB that can reach nothing but the table's own columns."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from twotower_core.errors import InputError
from twotower_features.ingest.personal import without_cells
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.values import cells

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

_SANDBOX: dict[str, Any] = {
    "enable_external_access": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}
_SAMPLE = 1000
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_TEXT_FUNCTIONS = re.compile(r"lower|upper|len|length|left|right|substr(ing)?|[lr]?trim")


@dataclass(frozen=True)
class Condition:
    key: str
    sql: str
    columns: tuple[str, ...]
    typed: frozenset[str]  # The columns that it computes with, rather than reads as text.

    @classmethod
    def parse(cls, key: str, sql: str) -> Self:
        query = f"SELECT ({sql}\n)"
        with _connect() as database:
            [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
        parsed = json.loads(tree)
        if parsed["error"]:
            raise InputError(f"`{key}` is not an SQL condition: {parsed['error_message']}.")
        select = parsed["statements"][0]["node"]
        if (
            len(parsed["statements"]) > 1
            or len(select.get("select_list", ())) != 1
            or select["from_table"]["type"] != "EMPTY"
            or any(node["class"] == "SUBQUERY" for node, _ in _walk(select, {}))
        ):
            raise InputError(f"`{key}` must be one condition on the table's own columns.")
        names: dict[str, str] = {}
        uses: dict[str, list[dict[str, Any]]] = {}
        for node, parent in _walk(select, {}):
            if node["class"] == "COLUMN_REF":
                name = node["column_names"][-1]
                uses.setdefault(names.setdefault(name.lower(), name), []).append(parent)
        typed = (
            name
            for name, parents in uses.items()
            if not any(map(_takes_text, parents))
            and not all(parent.get("type", "").endswith("_NULL") for parent in parents)
        )
        return cls(key, sql, tuple(uses), frozenset(typed))

    def apply(self, table: RawTable) -> RawTable:
        import duckdb

        columns = [(_typed if name in self.typed else _plain)(table, name) for name in self.columns]
        rows = pl.DataFrame(columns or [pl.int_range(len(table), eager=True)])
        with _connect() as database:
            database.execute("SET TimeZone = ?", [table.zone])
            try:
                relation = database.from_arrow(rows.to_arrow())
                holds = relation.project(f"({self.sql}\n)::BOOLEAN").pl().to_series()
            except duckdb.Error as error:
                problem = str(error).partition("\n")[0]
                if not isinstance(error, duckdb.BinderException | duckdb.CatalogException):
                    problem = f"{without_cells(error)}. Check the types of its columns."
                raise InputError(f"`{self.key}` cannot be applied: {problem}") from None
        if len(holds) != len(table):
            raise InputError(f"`{self.key}` must be true or false for each row on its own.")
        if holds.null_count():
            table.rejects.warnings.append(
                f"`{self.key}` drops {holds.null_count():,} rows because a cell is empty, such as "
                f"{table.cite(holds.is_null(), *self.columns)}. Keep them with `OR ... IS NULL`."
            )
        return table.skip(~holds.fill_null(False), "left out by `where`")


def _connect() -> "DuckDBPyConnection":
    import duckdb  # Most specs have no condition, and need not wait for this.

    return duckdb.connect(config=_SANDBOX)


def _walk(tree: Any, parent: dict[str, Any]) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    """Each expression in a syntax tree, with the one that holds it."""
    if isinstance(tree, dict) and "class" in tree:
        yield tree, parent
        parent = tree
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _walk(branch, parent)


def _takes_text(expression: dict[str, Any]) -> bool:
    """Whether it is a function of text, or has a string other than a date among its operands."""
    has_string = any(
        node["literal"]["kind"] == "STRING" and not _DATE.match(node["literal"]["text"])
        for node, parent in _walk(expression, {})
        if parent is expression and node["class"] == "CONSTANT"
    )
    return has_string or bool(_TEXT_FUNCTIONS.fullmatch(expression.get("function_name", "")))


def _plain(table: RawTable, name: str) -> pl.Series:
    column = table.raw[name]
    return table.feature(name, "category") if column.dtype == pl.String else _on_wall(column, table)


def _typed(table: RawTable, name: str) -> pl.Series:
    """Text files have no types, so a column has the one that most of its cells have."""
    column = table.raw[name]
    if column.dtype != pl.String:
        return _on_wall(column, table)
    sample = column.drop_nulls().head(_SAMPLE)
    if sample.is_empty():
        return pl.Series(name, dtype=pl.Null).extend_constant(None, len(column))
    if sample.str.contains("^[0-9]{16,}$").any():  # More digits than a float holds.
        return column.cast(pl.Int128, strict=False)
    if any(_mostly(cells.to_numbers(sample, mark).is_not_null()) for mark in ".,"):
        return table.numbers(name)
    if _mostly(cells.to_flags(sample).is_not_null()):
        return table.flags(name)
    times = table.times_or_null(name)
    return _on_wall(times, table) if 2 * times.count() >= column.count() else _plain(table, name)


def _on_wall(column: pl.Series, table: RawTable) -> pl.Series:
    """Times in a condition are on the clocks of the spec's zone."""
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        return column.dt.convert_time_zone(table.zone).dt.replace_time_zone(None)
    return column


def _mostly(rows: pl.Series) -> bool:
    return 2 * rows.sum() >= len(rows)
