"""What the columns of a table seem to be, by their names and their values."""

import re
from contextlib import suppress
from typing import Literal

import polars as pl

from twotower_core.errors import InputError
from twotower_core.spec.signature import KindName
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.headers import names_a_word_list, squashed
from twotower_features.ingest.tables.places import POINT
from twotower_features.ingest.values import cells
from twotower_features.ingest.values.nested import holds_records
from twotower_features.ingest.values.times import to_times

Role = Literal[
    "user", "item", "time", "lat", "lon", "session", "value", "kind", "query", "context",
    "radius", "available", "label", "point", "cancelled", "status", "gone",
]  # fmt: skip

_ID = "(id|uuid|key|code|no|number|ref)"
_USER = "(customer|user|eater|household|client|member|buyer|shopper|visitor|account|cust)"
_ITEM = "(item|product|store|vendor|restaurant|venue|merchant|shop|place|article|stock|business)"
_AT_USER = "(user|customer|delivery|dropoff|dest|destination|order|address|location|geo)"

# For each role, patterns of squashed column names, the likeliest first.
_NAMES: dict[Role, tuple[str, ...]] = {
    "user": (f"{_USER}{_ID}?|uid", f".*{_USER}(pseudo)?{_ID}", ".*email"),
    "item": (
        f"{_ITEM}{_ID}|sku|upc|asin",
        f".*{_ITEM}s?{_ID}|.*sku",
        f"(line)?{_ITEM}s?|id",
        f".*{_ITEM}s?name",
    ),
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
    "available": (
        "(is)?(active|available|enabled)|instock",
        f"{_ITEM}?(status|state|availability)|(is)?(published|live|listed|visible)",
        "(is)?open",
    ),
    "label": (f"{_ITEM}?(name|title)|label", f"{_ITEM}?description"),
    "point": (".*(coordinates|coords|lonlat|lnglat)|geom(etry)?|location|point|wkt",),
    "status": ("(order|financial|payment)?(status|state)",),
    "gone": ("(is)?(permanently)?(closed|deleted|archived|discontinued|disabled|hidden)",),
    "cancelled": ("(order)?(cancell?ed|voided)(at|on|date)",),
}
_DECORATION = re.compile(r"^properties\.|:(token|float)(_seq)?$")  # GeoJSON's and RecBole's.
_CLOCK = r"(?i)^(1899-12-3[01] )?[0-9]{1,2}:[0-9]{2}(:[0-9.]+)? ?([ap]m)?$"
USUAL_NAMES = ("id", "name", "lat", "latitude", "time", "date", "user_id", "customer_id", "item_id")


def by_name(table: RawTable, role: Role) -> list[str]:
    """The columns with values whose names suit a role, the likeliest first."""
    columns = [column for column in _plain_columns(table) if table.raw[column].count()]
    matches = (
        column
        for pattern in _NAMES[role]
        for column in columns
        if re.fullmatch(pattern, squashed(_DECORATION.sub("", column)))
    )
    is_constant = {column: _values(table, column).n_unique() == 1 for column in matches}
    return sorted(is_constant, key=lambda column: role in ("user", "item") and is_constant[column])


def merit_as_events(table: RawTable) -> float:
    """How much a table looks like an order log: 0 unless it has users, items and times."""
    users, items = by_name(table, "user"), [each for each in by_name(table, "item") if each != "id"]
    if not (users and items and time_columns(table)):
        return 0
    is_named = bool(re.search("order|event|purchase|transaction|sale", table.source.sql or ""))
    return is_named + len(table) / (len(table) + 1)


def merit_as_catalogue(table: RawTable, events: RawTable) -> float:
    """How much a table looks like the catalogue of some events: 0 unless it has their items."""
    items = by_name(events, "item")[:1]
    links = [theirs for ours, theirs in item_links(events, table) if ours in items]
    if not links:
        return 0
    noun = re.sub(f"{_ID}$", "", squashed(items[0]))
    is_named = noun in squashed((table.source.sql or "").rpartition(" ")[2])
    return 2 * is_named + (table.raw[links[0]].n_unique() == len(table)) + 1 - 1 / table.raw.width


def flags(table: RawTable, columns: list[str]) -> list[str]:
    """Those of some columns that say yes or no in nearly every row."""
    values = {name: _values(table, name) for name in columns}
    return [name for name, each in values.items() if cells.to_flags(each).count() > 0.9 * len(each)]


def points(table: RawTable) -> list[str]:
    """The columns that hold a pair of coordinates in each cell."""
    firsts = {name: table.raw[name].drop_nulls().head(200) for name in by_name(table, "point")}
    return [name for name in firsts if _mostly(cells.as_written(firsts[name]).str.contains(POINT))]


def distinct(table: RawTable, name: str) -> list[str]:
    return _values(table, name).drop_nulls().unique().sort().to_list()


def recurs(table: RawTable, name: str) -> bool:
    return table.raw[name].drop_nulls().is_duplicated().any()


def has_clock(table: RawTable, name: str) -> bool:
    """Whether a column of times has more than dates."""
    return (
        _values(table, name).head(200).str.contains("[1-9]:|:[0-9]?[1-9]|[1-9]0:|^[0-9]{9}").any()
    )


def clock_for(table: RawTable, date: str) -> str | None:
    """The column with the times of day, where a column of times has only dates."""
    if has_clock(table, date):
        return None
    clocks = [
        name
        for name in _plain_columns(table)
        if _mostly(_values(table, name).head(200).str.contains(_CLOCK))
        and table.raw[name].count() >= 0.9 * table.raw[date].count()
    ]
    twin = squashed(date).replace("date", "time")
    return min(clocks, key=lambda name: squashed(name) != twin, default=None)


def item_links(events: RawTable, items: RawTable) -> list[tuple[str, str]]:
    """Pairs of an events column and the catalogue id that it refers to, the likeliest first."""
    names = by_name(events, "item"), by_name(items, "item")
    ids = {name: _values(items, name).unique() for name in _plain_columns(items)}
    ids = {name: values for name, values in ids.items() if 2 * len(values) > len(items)}
    merits = {}
    for ours in _plain_columns(events):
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
        for name in _plain_columns(table)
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
    columns = (
        name for name in _plain_columns(table) if name in names or not _is_number(table, name)
    )
    ranked = sorted((name for name in columns if is_time(table, name)), key=merit, reverse=True)
    return [name for name in ranked if merit(name)[0] == merit(ranked[0])[0]]


def is_time(table: RawTable, name: str) -> bool:
    column = table.raw[name].drop_nulls().head(200)
    if column.dtype.is_nested():
        return False
    with suppress(cells.CellError):
        times = to_times(column, "UTC")
        return _mostly(times.dt.year().is_between(1980, 2100).fill_null(False))
    return True  # Only the order of its parts is in doubt.


def feature_kind(table: RawTable, name: str) -> KindName | None:
    """None for what a model cannot learn from: constants, unique codes, times and links."""
    if isinstance(table.raw[name].dtype, pl.List | pl.Array) or names_a_word_list(name):
        return "tags" if _are_tags(table, name) else None
    if name not in _plain_columns(table):
        return None
    values, label = _values(table, name), squashed(name)
    variety = values.n_unique()
    if variety < 2 or 5 * len(values) < len(table):
        return None
    if _mostly(values.str.starts_with("[")):
        return "tags" if _are_tags(table, name) else None
    is_category = variety <= max(len(values) / 2, min(len(values), 12))
    if _is_number(table, name):
        if re.search(r"(^|[\W_])(id|ID|code|zip|phone)$|[a-z]Id$|zipcode|postcode", name):
            return "category" if 2 * variety <= len(values) else None
        return "number"
    if is_time(table, name) or _mostly(values.str.contains(r"^\d\d?[:.]\d\d|://|@|^\{.*:")):
        return None
    words = values.str.count_matches(r"\S+").mean()
    is_split = 4 * values.str.contains(r"[,;|]").sum() > len(values) or "tags" in label
    if is_split and not re.search("desc|address|menu", label) and _are_tags(table, name):
        return "tags"
    if isinstance(words, float) and words >= (4 if is_category else 1.5):
        return "text"
    return "category" if is_category else None


def _values(table: RawTable, name: str) -> pl.Series:
    """A column's values as text, with each element of a list as one."""
    column = table.raw[name]
    while column.dtype.is_nested():
        column = column.explode()
    return cells.to_labels(column.drop_nulls())


def _plain_columns(table: RawTable) -> list[str]:
    """The columns that hold neither records nor bytes."""
    types = {name: table.raw[name].dtype for name in table.columns}
    return [name for name, each in types.items() if not holds_records(each) and each != pl.Binary]


def _are_tags(table: RawTable, name: str) -> bool:
    """Whether a column reads as tags of a few words, and is not a field of a column that does."""
    parent = name.rpartition(".")[0]
    if (
        parent in table
        and isinstance(table.raw[parent].dtype, pl.List)
        and _are_tags(table, parent)
    ):
        return False
    with suppress(InputError):
        tags = table.tags(name).explode().drop_nulls()
        return _mostly((tags.str.count_matches(r"\S+") <= 3) & ~tags.str.contains(r"\d\.\d|://"))
    return False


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
