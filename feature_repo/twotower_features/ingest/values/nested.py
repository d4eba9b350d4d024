"""Records and lists: their fields as columns, and columns from Python's objects."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, time, timedelta
from itertools import accumulate, chain
from typing import Any

import polars as pl
import pyarrow as pa

from twotower_core.data.columns import by_distinct
from twotower_core.data.written_lists import parse_written

MOST_FIELDS = 200  # Records with more keys between them than this, and than any one has, stay text.

_EXACT = {str: pl.String, bool: pl.Boolean, float: pl.Float64, bytes: pl.Binary}


def fields_of(schema: Mapping[str, pl.DataType]) -> dict[str, pl.Expr]:
    """Each column, and each field inside one by its path. A list of records has a list of each."""
    columns = [(name, pl.nth(at), dtype) for at, (name, dtype) in enumerate(schema.items())]
    inner = {
        name + path: field
        for name, column, dtype in columns
        for path, field in _fields(column, dtype)
        if name + path not in schema
    }
    return {name: column for name, column, _ in columns} | inner


def holds_records(dtype: pl.DataType) -> bool:
    """Whether cells of this type are records, or lists of them."""
    while isinstance(dtype, pl.List | pl.Array):
        dtype = dtype.inner  # type: ignore[assignment]
    return dtype.is_nested()


def parsed(text: pl.Series) -> pl.Series:
    """The lists and records that cells spell out, as in `[{"sku": "a"}]`. Others are null."""
    return by_distinct(text, lambda cells: column_of(list(map(parse_written, cells))))


def column_of(values: Sequence[Any]) -> pl.Series:
    """A column that loses no value: what has no one type becomes text."""
    types = set(map(type, values)) - {type(None)}
    if not types:
        return pl.Series(values)
    if types == {dict}:
        return _records(values)
    if types & {list, tuple}:
        return _lists(values)
    if len(types) == 1 and (dtype := _EXACT.get(next(iter(types)))):
        return pl.Series(values, dtype=dtype)
    is_integer = types == {int} and max(abs(each or 0) for each in values) < 2**63
    if is_integer or (len(types) == 1 and issubclass(*types, date | time | timedelta)):  # type: ignore[call-arg]
        return pl.Series(values)
    return pl.Series([as_text(each) for each in values], dtype=pl.String)


def as_text(value: Any) -> str | None:
    """One value as text, with a list or a record as JSON."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)


def _fields(column: pl.Expr, dtype: pl.DataType) -> Iterator[tuple[str, pl.Expr]]:
    if isinstance(dtype, pl.Struct):
        for at, field in enumerate(dtype.fields):
            yield f".{field.name}", column.struct[at]
            for path, inner in _fields(column.struct[at], field.dtype):  # type: ignore[arg-type]
                yield f".{field.name}{path}", inner
    elif isinstance(dtype, pl.List):
        for path, inner in _fields(pl.element(), dtype.inner):  # type: ignore[arg-type]
            yield path, column.list.eval(inner)


def _records(values: Sequence[dict[Any, Any] | None]) -> pl.Series:
    records = [each or {} for each in values]
    keys = dict.fromkeys(chain.from_iterable(records))
    if not keys or len(keys) > max(
        MOST_FIELDS, *map(len, records)
    ):  # The keys are data, such as ids.
        return pl.Series([as_text(each or None) for each in values], dtype=pl.String)
    fields = {str(key): column_of([each.get(key) for each in records]) for key in keys}
    return pl.DataFrame(fields).to_struct()


def _lists(values: Sequence[Any]) -> pl.Series:
    """A value that stands alone among lists is a list of one."""
    lists = [
        each if isinstance(each, list | tuple) else () if each is None else (each,)
        for each in values
    ]
    elements = column_of(list(chain.from_iterable(lists))).to_arrow()
    offsets = pa.array([0, *accumulate(map(len, lists))], pa.int64())
    absent = pa.array([each is None for each in values])
    return pl.Series(pa.LargeListArray.from_arrays(offsets, elements, mask=absent))
