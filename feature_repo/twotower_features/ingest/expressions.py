"""The SQL of `where` and `compute`, run by a DuckDB that can reach nothing but the table."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import polars as pl

from twotower_core.errors import InputError
from twotower_core.normalization import EXACT_FLOATS
from twotower_core.spec.tables import Source
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.databases import DUCKDB_SANDBOX, duckdb_complaint
from twotower_features.ingest.values import cells

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

Node = dict[str, Any]
Use = Literal["text", "value"]  # Whether a column of text is read as it is, or for what it spells.

_SAMPLE = 1000
_POSITION = "position of the row"
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_OF_TEXT = re.compile(
    r"lower|upper|[lu]case|len|length|left|right|substr(ing)?|[lr]?trim|concat|\|\||md5|sha\d+"
    r"|hash|reverse|strip_accents|contains|(starts|ends)_with|json.*|array_(extract|slice)",
    re.IGNORECASE,
)
_TEXT_TYPE = re.compile(r"(?i)(var|bp)?char|text|string|json")
_OF_TIME = re.compile(r"strftime|date_?(trunc|part|diff|sub)|timezone")
_PASSES_ON = re.compile(r"OPERATOR_COALESCE|CASE_EXPR|if|ifnull|nullif|list_value|greatest|least")
_VOLATILE = re.compile(
    r"(?i)\b(now|today|age|ago|random|\w*uuid\w*|\w*current_\w+|transaction_timestamp)\W?\("
    r"|\b(current_(date|time)|localtime)"
)
_SINCE_1970 = ("epoch_ms(", "make_timestamp_")  # These give times in UTC, without saying so.


@dataclass(frozen=True)
class Expression:
    key: str
    sql: str  # A query in which each use of a column has a name of its own.
    inputs: dict[str, tuple[str, Use]]  # The column and its use, by that name.
    spans_rows: bool  # A row's value may depend on other rows.

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for column, _ in self.inputs.values()))

    @classmethod
    def parse(cls, key: str, sql: str, *, is_condition: bool = False) -> Self:
        kind = "condition" if is_condition else "expression"
        with _connect() as database:
            query = f"SELECT ({sql}\n)"
            [(tree,)] = database.execute("SELECT json_serialize_sql(?)", [query]).fetchall()
            parsed = json.loads(tree)
            if parsed["error"]:
                raise InputError(f"`{key}` is not an SQL {kind}: {parsed['error_message']}.")
            select = parsed["statements"][0]["node"]
            if (
                len(parsed["statements"]) > 1
                or len(select.get("select_list", ())) != 1
                or select["from_table"]["type"] != "EMPTY"
                or any(node["class"] in ("SUBQUERY", "STAR") for node, _ in _walk(select))
            ):
                raise InputError(f"`{key}` must be one {kind} on the table's own columns.")
            inputs = _name_inputs(select, "value" if is_condition else "text")
            [(query,)] = database.execute(
                "SELECT json_deserialize_sql(?)", [json.dumps(parsed)]
            ).fetchall()
        sql = query.removeprefix("SELECT ")
        spans_rows = any(node["class"] == "WINDOW" for node, _ in _walk(select))
        return cls(key, f"({sql})::BOOLEAN" if is_condition else sql, inputs, spans_rows)

    def evaluate(self, table: RawTable) -> pl.Series:
        """One value for each row."""
        import duckdb

        rows = pl.DataFrame(
            {
                name: (_value if use == "value" else _text)(table, column)
                for name, (column, use) in self.inputs.items()
            }
            | {_POSITION: pl.int_range(len(table), eager=True)}
        )
        with _connect() as database:
            database.execute("SET TimeZone = ?", [table.zone])
            try:
                relation = database.from_arrow(rows.to_arrow())
                values, positions = relation.project(f'{self.sql} AS value, "{_POSITION}"').pl()
            except pl.exceptions.ComputeError:
                raise InputError(f"`{self.key}` gives an interval. Use epoch(...) of it.") from None
            except duckdb.Error as error:
                problem = duckdb_complaint(error)
                if _POSITION not in problem:
                    raise InputError(f"`{self.key}` cannot be applied: {problem}") from None
                values = positions = pl.Series()  # It is an aggregate.
        if len(values) != len(table):
            raise InputError(f"`{self.key}` must give one value for each row on its own.")
        if values.dtype == pl.Datetime and self.sql.startswith(_SINCE_1970):
            values = values.dt.replace_time_zone("UTC")
        return pl.Series(values if positions.is_sorted() else values[positions.arg_sort()])

    def filter(self, table: RawTable) -> RawTable:
        """The rows that meet this condition."""
        holds = self.evaluate(table)
        if holds.null_count():
            table.rejects.warnings.append(
                f"`{self.key}` drops {holds.null_count():,} rows because a cell is empty, such as "
                f"{table.cite(holds.is_null(), *self.columns)}. Keep them with `OR ... IS NULL`."
            )
        return table.skip(~holds.fill_null(False), "left out by `where`")


def is_volatile(source: Source) -> bool:
    """Whether a source's SQL may make something else of the same row later, as `now()` does."""
    return any(map(_VOLATILE.search, [source.where or "", *source.compute.values()]))


def _connect() -> DuckDBPyConnection:
    import duckdb  # Most specs have no SQL, and need not wait for this.

    return duckdb.connect(config=DUCKDB_SANDBOX)


def _walk(tree: Any, above: tuple[Node, ...] = ()) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    """Each expression in a syntax tree, with those that hold it, the nearest first."""
    if isinstance(tree, dict) and "class" in tree:
        yield tree, above
        above = (tree, *above)
    if isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from _walk(branch, above)


def _name_inputs(select: Node, whole: Use) -> dict[str, tuple[str, Use]]:
    """Rename each reference to a column after the column and its use, and return those names.

    `whole` is the use of the expression as a whole.
    """
    nodes = list(_walk(select))
    parameters = {
        each["column_names"][0]
        for node, _ in nodes
        if node["class"] == "LAMBDA" and node.get("syntax_type") != "SINGLE_ARROW"
        for each, _ in _walk(node["lhs"])
        if each["class"] == "COLUMN_REF"
    }
    spellings: dict[str, str] = {}
    uses = []
    for node, above in nodes:
        if node["class"] == "COLUMN_REF" and node["column_names"][0] not in parameters:
            column = ".".join(node["column_names"])
            uses.append(
                (node, spellings.setdefault(column.lower(), column), _use(node, above, whole))
            )
    as_value = {column for _, column, use in uses if use == "value"}
    inputs: dict[str, tuple[str, Use]] = {}
    for node, column, stated in uses:
        use = stated or ("value" if column in as_value else "text")
        name = f"{column} " if use == "text" and column in as_value else column
        node["column_names"], inputs[name] = [name], (column, use)
    return inputs


def _use(node: Node, above: tuple[Node, ...], whole: Use) -> Use | None:
    """How a node's value is used, or None where any type would do."""
    if not above:
        return whole
    parent = above[0]
    function = parent.get("function_name") or parent["type"]
    operands = [each for each, holders in _walk(parent) if holders and holders[0] is parent]
    tests = [check["when_expr"] for check in parent.get("case_checks", ())]
    tests += operands[:1] * (function == "if")
    if function.endswith("_NULL"):
        return None
    if any(node is test for test in tests) or _OF_TIME.fullmatch(function):
        return "value"
    if _OF_TEXT.fullmatch(function) or any(map(_is_string, operands)):
        return "text"
    if parent["class"] == "CAST" and _TEXT_TYPE.fullmatch(parent["type_expr"]["type_name"]):
        return "text"
    others = (each for each in operands if not any(each is test for test in tests))
    if _PASSES_ON.fullmatch(function) and not any(map(_is_number, others)):
        return _use(parent, above[1:], whole)
    return "value"


def _is_string(node: Node) -> bool:
    """Whether it is a string other than a date."""
    literal = node.get("literal", {})
    return literal.get("kind") == "STRING" and not _DATE.match(literal["text"])


def _is_number(node: Node) -> bool:
    """Whether it is a number, or arithmetic."""
    text = str(node.get("literal", {}).get("text", ""))
    return node.get("function_name") in tuple("+-*/") or bool(re.match(r"[\d.]", text))


def _text(table: RawTable, name: str) -> pl.Series:
    column = table.raw[name]
    return table.labels(name) if isinstance(column.dtype, pl.String | pl.Categorical) else column


def _value(table: RawTable, name: str) -> pl.Series:
    """Text files have no types, so a column has the one that most of its cells have."""
    column = table.raw[name]
    if not isinstance(column.dtype, pl.String | pl.Categorical):
        return _on_wall(column, table)
    column = column.cast(pl.String)
    sample = column.filter(~cells.is_placeholder(column)).head(_SAMPLE)
    if sample.is_empty():
        return pl.Series(name, dtype=pl.Null).extend_constant(None, len(column))
    if sample.str.contains("^[0-9]{16,}$").any():  # More digits than a float holds.
        whole = column.cast(pl.Int64, strict=False)
        return (
            whole
            if whole.count() == column.count()
            else column.cast(pl.Decimal(38, 0), strict=False)
        )
    if any(_mostly(cells.to_numbers(sample, mark).is_not_null()) for mark in ".,"):
        numbers = table.numbers(name)
        is_whole = ((numbers == numbers.round()) & (numbers.abs() < EXACT_FLOATS)).all()
        return numbers.cast(pl.Int64) if is_whole else numbers
    if _mostly(cells.to_flags(sample).is_not_null()):
        return table.flags(name)
    times = table.times_or_null(name)
    return _on_wall(times, table) if 2 * times.count() >= column.count() else _text(table, name)


def _on_wall(column: pl.Series, table: RawTable) -> pl.Series:
    """Times are reckoned with on the clocks of the spec's zone."""
    if isinstance(column.dtype, pl.Datetime) and column.dtype.time_zone:
        return column.dt.convert_time_zone(table.zone).dt.replace_time_zone(None)
    return column


def _mostly(rows: pl.Series) -> bool:
    return 2 * rows.sum() >= len(rows)
