"""JSON Lines, and JSON documents that hold a list of records."""

import json
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any

import polars as pl

from twotower_core.errors import InputError
from twotower_features.ingest.sources.grid import Grid, numbered
from twotower_features.ingest.sources.headers import count_named
from twotower_features.ingest.sources.limits import LONGEST_DOCUMENT, check_columns
from twotower_features.ingest.sources.text import lines_of, whole_lines
from twotower_features.ingest.values.nested import MOST_FIELDS, column_of

_START = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_LINES = re.compile(r"(?i)\.(jsonl|ndjson)\b")
_KEY = re.compile(r'"([^"]*)" ?:')
_GAP = re.compile(r"[\s,]*")
_RECORDS_AT_ONCE = 50_000
_RECORDS_COMPARED = 100
_SAMPLED = 1 << 18  # Characters.

# Python writes NaN and Infinity, though JSON has neither.
_DECODER = json.JSONDecoder(parse_constant=lambda _: None, strict=False)

Record = dict[str, Any]


def is_json(text: str) -> bool:
    return bool(_START.match(text))


def json_grids(blocks: Iterator[str], name: str, wanted: Collection[str]) -> Iterator[Grid]:
    first = next(blocks)
    line, _, more = first.lstrip().partition("\n")
    has_lines = False
    with suppress(ValueError):
        has_lines = bool(more.strip() or _LINES.search(name)) and isinstance(
            _DECODER.decode(line), dict
        )
    if has_lines:
        yield from _lines(whole_lines(chain([first], blocks), name), name)
        return
    records = _records(_values(_whole(chain([first], blocks), name), name), name, wanted)
    starts = range(0, len(records), _RECORDS_AT_ONCE)
    yield from numbered(
        (_frame(records[at : at + _RECORDS_AT_ONCE], name) for at in starts), "json"
    )


def _lines(blocks: Iterator[str], name: str) -> Iterator[Grid]:
    number = 1
    for block in blocks:
        lines = pl.Series([block]).str.split("\n")[0].head(-1)
        numbers = number + lines.str.contains(r"\S").arg_true()
        if len(numbers):
            frame = None
            if len(set(_KEY.findall(block, 0, _SAMPLED))) <= MOST_FIELDS:  # Or keys may be data.
                with suppress(pl.exceptions.PolarsError):  # NaN, mixed types, or bad syntax.
                    frame = pl.read_ndjson(block.encode(), infer_schema_length=None)
            if frame is None:
                numbered_lines = enumerate(lines_of(block), number)
                records = [_record(line, at, name) for at, line in numbered_lines if line.strip()]
                frame = _frame(records, name)
            yield Grid.of(frame.lazy(), numbers, "json")
        number += len(lines)


def _record(line: str, number: int, name: str) -> Record:
    try:
        record = _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise _not_json(name, number, error) from None
    if not isinstance(record, dict):
        raise InputError(f"{name} line {number:,} is not a JSON object, as the other lines are.")
    return record


def _whole(blocks: Iterator[str], name: str) -> str:
    parts, length = [], 0
    for block in blocks:
        parts.append(block)
        if (length := length + len(block)) > LONGEST_DOCUMENT:
            raise InputError(
                f"{name} is one JSON document of over {LONGEST_DOCUMENT:,} characters, the limit. "
                "Export it as JSON Lines."
            )
    return "".join(parts)


def _values(text: str, name: str) -> list[Any]:
    """The values in a document. Some tools write several, one after another."""
    values, end = [], 0
    while (start := _GAP.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise _not_json(name, error.lineno, error) from None
        values.append(value)
    return values


def _records(values: list[Any], name: str, wanted: Collection[str]) -> list[Record]:
    """The list of records that has the most wanted columns: the document, or one inside it."""
    top = [each for value in values for each in (value if isinstance(value, list) else [value])]
    if not all(isinstance(each, dict) for each in top):
        raise InputError(f"{name} should hold JSON objects, one for each row.")
    if len(values) > 1 or isinstance(values[0], list):
        return top
    if top[0] and all(
        isinstance(each, dict) and "".join(each).isdigit() for each in top[0].values()
    ):
        rows = dict.fromkeys(
            chain.from_iterable(top[0].values())
        )  # pandas writes column by column.
        return [{key: cells.get(row) for key, cells in top[0].items()} for row in rows]
    lists = dict(_lists_in(top[0]))
    named = {
        key: count_named(Grid.of(_frame(records[:_RECORDS_COMPARED], name).lazy()).header, wanted)
        for key, records in lists.items()
    }
    own = [key for key in top[0] if not isinstance(top[0][key], list)]
    if not named or count_named(own, wanted) > max(named.values()):
        return top
    best = [key for key in named if named[key] == max(named.values())]
    if count_named(own, wanted) == named[best[0]] > 0:
        raise InputError(
            f"{name} could be one row, or hold its rows in `{best[0]}`. Save the rows as a list."
        )
    if len(best) > 1 and named[best[0]]:
        raise InputError(
            f"{name} has the same columns in the lists `{best[0]}` and `{best[1]}`. "
            "Save each as a file of its own."
        )
    return max((lists[key] for key in best), key=len)


def _lists_in(record: Record, path: str = "") -> Iterator[tuple[str, list[Record]]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _lists_in(value, f"{path}{key}.")
        elif isinstance(value, list) and all(isinstance(each, dict) for each in value):
            yield path + key, value


def _frame(records: list[Record], name: str) -> pl.DataFrame:
    keys = dict.fromkeys(chain.from_iterable(records))
    check_columns(len(keys), name)
    columns = {key: column_of([each.get(key) for each in records]) for key in keys}
    return pl.DataFrame(columns, height=len(records))


def _not_json(name: str, line: int, error: json.JSONDecodeError) -> InputError:
    return InputError(
        f"{name} is damaged: line {line:,} is not JSON. {error.msg} at character {error.colno:,}."
    )
