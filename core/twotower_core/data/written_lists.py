"""Lists and records that an export wrote as text: JSON, and what languages and engines print."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

BRACKETED = r"""(?s)^(\[.*\]|\{.*\}|c?\(["'].*\))$"""

_ELEMENT = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^,\s\[\]{}][^,\[\]{}]*""")
_HAS_RECORD = re.compile(r"""\{\s*u?(["'])[^"']*\1\s*:""")
_PRINTED_RECORD = re.compile(r"(?:^|(?<=\}), ?)\{([^{}]*)\}|\bRow\(((?:'[^']*'|[^()'])*)\)")
_IN_BRACKETS_ITSELF = re.compile(r"""\[[^\[\]"']*\]""" r"\s*\w")  # As in `[12] Chair [XL]`.
_NUMBERS = re.compile(r"[-+\d.\s]+")
_NAME_FIELDS = ("name", "alias", "slug", "title", "label", "tag")


def parse_written(cell: str) -> list[Any] | dict[str, Any] | None:
    """The list or record that a cell spells out, or None if it is not in brackets."""
    if not re.match(BRACKETED, cell):
        return None
    with suppress(ValueError, RecursionError):
        written: list[Any] | dict[str, Any] = json.loads(cell, parse_constant=lambda _: None)
        return written
    if _HAS_RECORD.search(cell) and isinstance(literal := _literal(cell), list | dict):
        return literal
    if records := _PRINTED_RECORD.findall(cell[1:-1]):
        return [_fields("".join(each)) for each in records]
    if _IN_BRACKETS_ITSELF.match(cell):
        return [cell]
    elements: list[Any] = []
    for element in map(str.strip, _ELEMENT.findall(cell.removeprefix("c")[1:-1])):
        if element[0] == element[-1] and element[0] in "\"'":
            elements.append(("\\" in element and _literal(element)) or element[1:-1])
        elif _NUMBERS.fullmatch(element):
            elements += element.split()
        elif element not in ("NULL", "None", "nan"):
            elements.append(element)
    return elements


def names_in(value: Any) -> Iterator[Any]:
    """The plain values in nested lists. A record stands for its name, and must have one."""
    if isinstance(value, dict):
        fields = {str(key).lower(): each for key, each in value.items()}
        if fields and not fields.keys() & _NAME_FIELDS:
            raise ValueError("holds records that have no `name`")
        value = next((fields[key] for key in _NAME_FIELDS if key in fields), None)
    if isinstance(value, list | tuple):
        for each in value:
            yield from names_in(each)
    elif value is not None:
        yield value


def _fields(record: str) -> dict[str, str | None]:
    """Athena's `id=a, price=2`, or Spark's `a, 2`, whose fields are then numbered from 1."""
    named = re.findall(r"(\w+)=(.*?)(?=, ?\w+=|$)", record)
    fields = named or [(str(at), each) for at, each in enumerate(record.split(","), 1)]
    values = {name: value.strip().strip("'") for name, value in fields}
    return {name: None if each in ("null", "None") else each for name, each in values.items()}


def _literal(text: str) -> Any:
    with warnings.catch_warnings(action="ignore"):  # Python warns of escapes that it lacks.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(text)
        return None
