"""What the columns of a table seem to be, by their names and their values."""

import re
from contextlib import suppress
from typing import Literal

import polars as pl

from twotower_core.spec.signature import KindName
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.headers import squashed
from twotower_features.ingest.values import cells
from twotower_features.ingest.values.times import to_times

Role = Literal[
    "user", "item", "time", "lat", "lon", "session", "value", "kind", "query", "context",
    "radius", "available", "label",
]  # fmt: skip

_ID = "(id|uuid|key|code|no|number|ref)"
_USER = "(customer|user|eater|household|client|member|buyer|shopper|visitor|account|cust)"
_ITEM = "(item|product|store|vendor|restaurant|venue|merchant|shop|place|article|stock|business)"
_AT_USER = "(user|customer|delivery|dropoff|dest|destination|order|address|location|geo)"

# For each role, patterns of squashed column names, the likeliest first.
_NAMES: dict[Role, tuple[str, ...]] = {
    "user": (f"{_USER}{_ID}?|uid", f".*{_USER}{_ID}", ".*email"),
    "item": (f"{_ITEM}{_ID}|sku|upc|asin", f".*{_ITEM}{_ID}|{_ITEM}|id"),
    "time": (
        "(created|ordered|placed|purchased?|order|event|transaction|invoice)?"
        "(at|on|time|timestamp|datetime|date|ts)(utc)?",
        ".*(created|ordered|placed|timestamp).*",
        ".*(time|date|at|ts|epoch|ms)",
    ),
    "lat": (f"{_AT_USER}*lat(itude)?", ".*(?<!f)lat(itude)?(deg)?"),
    "lon": (f"{_AT_USER}*(lon|lng|long|longitude)", ".*(lon|lng|long|longitude)(deg)?"),
    "session": (f".*(session|visit|order|basket|cart|invoice|transaction|receipt){_ID}",),
    "value": (
        "(grand|order)?total|amount|revenue|(sales|order)?value",
        "(?!.*(discount|tax|tip|fee)).*(total|amount)",
    ),
    "kind": ("action|event|(event|action|interaction|behaviou?r)(type|name|kind)|kind",),
    "query": ("(search)?query|search(text|terms?)?",),
    "context": ("platform|device(type)?|channel|os",),
    "radius": (".*radius.*|(serving|max|maxdelivery|delivery)(distance|range)(km)?",),
    "available": ("(is)?(active|available|enabled)|instock",),
    "label": (f"{_ITEM}?(name|title)|label", f"{_ITEM}?description"),
}
USUAL_NAMES = ("id", "name", "lat", "latitude", "time", "date", "user_id", "customer_id", "item_id")


def by_name(table: RawTable, role: Role) -> list[str]:
    """The columns with values whose names suit a role, the likeliest first."""
    matches = (
        column
        for pattern in _NAMES[role]
        for column in table.columns
        if re.fullmatch(pattern, squashed(column)) and table.raw[column].count()
    )
    return list(dict.fromkeys(matches))


def item_links(events: RawTable, items: RawTable) -> list[tuple[str, str]]:
    """Pairs of an events column and the catalogue id that it refers to, the likeliest first."""
    names = by_name(events, "item"), by_name(items, "item")
    ids = {name: _values(items, name).unique() for name in items.columns}
    ids = {name: values for name, values in ids.items() if 2 * len(values) > len(items)}
    merits = {}
    for ours in events.columns:
        values = _values(events, ours)
        for theirs, known in ids.items():
            found = values.filter(values.is_in(known.implode()))
            if 2 * len(found) > len(events):
                hints = (ours in names[0]) + (theirs in names[1]) + found.is_duplicated().any()
                shares = len(found) / len(events) + found.n_unique() / len(known)
                merits[ours, theirs] = hints + shares
    return sorted(merits, key=merits.__getitem__, reverse=True)


def repeating(table: RawTable) -> list[str]:
    """Columns of codes that recur, as users and items do, the most varied first."""
    variety = {
        name: values.n_unique()
        for name in table.columns
        if len(values := _values(table, name))
        and not _mostly(values.str.contains(r"^-?\d+[.,]\d+$"))
        and not is_time(table, name)
    }
    varied = [name for name, count in variety.items() if count > 1]
    return sorted(varied, key=lambda name: (variety[name] == len(table), -variety[name]))


def time_columns(table: RawTable) -> list[str]:
    """The fullest ones: the best named first, and then the finest."""
    names = by_name(table, "time")

    def merit(name: str) -> tuple[float, bool, int]:
        fill = round(table.raw[name].count() / len(table), 1)
        is_usual = bool(re.fullmatch(_NAMES["time"][0], squashed(name)))
        return fill, is_usual, table.raw[name].n_unique()

    # Any large number could be a time, so numbers need a name that says so.
    columns = (name for name in table.columns if name in names or not _is_number(table, name))
    ranked = sorted((name for name in columns if is_time(table, name)), key=merit, reverse=True)
    return [name for name in ranked if merit(name)[0] == merit(ranked[0])[0]]


def is_time(table: RawTable, name: str) -> bool:
    column = table.raw[name].drop_nulls().head(200)
    with suppress(cells.CellError):
        times = to_times(column, "UTC")
        return _mostly(times.dt.year().is_between(1980, 2100).fill_null(False))
    return True  # Only the order of its parts is in doubt.


def feature_kind(table: RawTable, name: str) -> KindName | None:
    """None for what a model cannot learn from: constants, unique codes, times and links."""
    values, label = _values(table, name), squashed(name)
    distinct = values.n_unique()
    if distinct < 2 or 5 * len(values) < len(table):
        return None
    if isinstance(table.raw[name].dtype, pl.List | pl.Array):
        return "tags"
    is_category = distinct <= max(len(values) / 2, min(len(values), 12))
    if _is_number(table, name):
        if re.search(r"(^|[\W_])(id|ID|code|zip|phone)$|[a-z]Id$|zipcode|postcode", name):
            return "category" if 2 * distinct <= len(values) else None
        return "number"
    if is_time(table, name) or _mostly(values.str.contains(r"^\d\d?[:.]\d\d|://|@|^\{.*:")):
        return None
    words = values.str.count_matches(r"\S+").mean()
    if 4 * values.str.contains(r"[,;|]").sum() > len(values) or "tags" in label:
        tags = cells.to_tags(values).explode().drop_nulls()
        if _mostly(tags.str.count_matches(r"\S+") <= 3) and not re.search(
            "desc|address|menu", label
        ):
            return "tags"
    if isinstance(words, float) and words >= (4 if is_category else 1.5):
        return "text"
    return "category" if is_category else None


def _values(table: RawTable, name: str) -> pl.Series:
    return cells.to_labels(table.raw[name].drop_nulls())


def _is_number(table: RawTable, name: str) -> bool:
    column = table.raw[name].drop_nulls()
    column = column.filter(~cells.is_placeholder(column))
    return any(
        cells.to_numbers(column, mark).count() > 0.9 * len(column)
        for mark in ".,"
        if column.dtype == pl.String or column.dtype.is_numeric()
    )


def _mostly(rows: pl.Series) -> bool:
    return 2 * rows.sum() > len(rows)
