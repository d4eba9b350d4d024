"""The table of events."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import polars as pl

from twotower_core.data.clock import DAY
from twotower_core.errors import InputError
from twotower_core.spec.signature import Kinds
from twotower_core.spec.tables import Events
from twotower_features.ingest.assembly import Assembly
from twotower_features.ingest.baskets import refuse_unsplit_lists
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE, ROW
from twotower_features.ingest.sources.headers import squashed
from twotower_features.ingest.tables.catalogue_match import (
    question_groups,
)
from twotower_features.ingest.tables.columns import named, read_features, tag_columns, warn_of_empty
from twotower_features.ingest.tables.items_and_users import ItemTable
from twotower_features.ingest.tables.places import read_places
from twotower_features.ingest.values.cells import (
    LONGEST_PLACEHOLDER,
    is_placeholder,
    to_ids,
    to_labels,
    to_text,
)
from twotower_features.ingest.values.codes import Coded
from twotower_features.ingest.values.ordering import stable_order

_EARLIEST = datetime(1980, 1, 1, tzinfo=UTC)  # Earlier times are what systems write for "unknown".
CLOCK_ERROR = DAY
IN_THE_FUTURE = "with a time in the future"
_VARIED = ("user", "item", "time", "date", "location", "session", "value", "group")


def event_assembly(loader: Loader, events: Events) -> Assembly:
    columns = named("events", events, *_VARIED, "kind", "query", "features")
    return Assembly(loader, "events", events, columns, lists=tag_columns(events))


def category_columns(events: Events) -> set[str]:
    """The columns that have few values."""
    few = [name for name, kind in events.features.items() if kind == "category"]
    return {*few, *named("events", events, "kind", "query")} - {*named("events", events, *_VARIED)}


def clean_events(
    events: Events, listing: ItemTable | None, cutoff: datetime | None, table: RawTable
) -> pl.DataFrame:
    """Some sound events with their `FILE` and `ROW`, in order of `user`.

    What depends on other rows or on today's catalogue is still to be decided. A row whose kind has
    no weight is set aside, and is given too, with a null `kind` and no details.
    """
    if events.date:
        table = _with_dates(table, events.date, events.time)
    table = _with_times(table, events.time, cutoff)
    if not events.date and squashed(events.time).endswith("date"):
        _question_dates(table, events.time)
    unweighted = pl.DataFrame()
    if events.kind:
        table = _with_kinds(table, events, events.kind)
        others = table.keep(table.clean["kind"].is_null())
        ids = {"user": others.labels(events.user), "item": others.labels(events.item)}
        unweighted = others.raw.select(FILE, ROW, others.clean["time"], **ids).drop_nulls()
        table = table.skip(table.clean["kind"].is_null(), "with a kind that has no weight")
    table = table.add_each(
        lambda table: {"user": table.coded(events.user, to_ids)},
        lambda table: {"item": table.coded(events.item, to_ids)},
    )
    advice = f"To leave out guests, set `events.where` to '\"{events.user}\" IS NOT NULL'."
    table = table.reject(table.clean["user"].is_null(), "with no user", advice=advice)
    table = table.reject(table.clean["item"].is_null(), "with no item")
    table.rejects.assert_accounted_for(table.key, used=len(table))
    if not len(table):
        return pl.DataFrame(schema={"user": pl.String, FILE: pl.String, ROW: pl.UInt32})
    _question_items(table, events.item, listing)
    warn_of_empty(table)

    table = _with_details(table, events, listing)
    _question_placeholders(table, "user", events.user)
    if not listing:
        _question_placeholders(table, "item", events.item)
    order, _ = stable_order([table.clean["user"].to_numpy()])
    table = table.add(**table.raw.select(FILE, ROW).to_dict())
    rows = table.decoded(pl.Series(order.astype("uint32")))
    if not events.kind:
        rows = rows.with_columns(kind=pl.lit(events.default_kind))
    return pl.concat([rows, unweighted], how="diagonal").sort("user") if len(unweighted) else rows


def _with_details(table: RawTable, events: Events, listing: ItemTable | None) -> RawTable:
    def details(table: RawTable) -> dict[str, pl.Series | Coded]:
        columns: dict[str, pl.Series | Coded] = {}
        if events.session:
            sessions = table.raw[events.session]  # Whole numbers become text later.
            columns["session"] = (
                sessions if sessions.dtype.is_integer() else table.ids(events.session)
            )
        if events.value:
            columns["value"] = table.numbers(events.value)
        if events.query:
            columns["query"] = table.coded(events.query, to_text)
        if events.group:
            columns["group"] = table.coded(events.group, to_ids)
        return columns

    table = table.add_each(
        lambda table: read_features(table, events),
        lambda table: read_places(table, events.location) if events.location else {},
        details,
    )
    if events.group:
        question_groups(table, events.group, listing)
    return table


def _with_dates(table: RawTable, date: str, time: str) -> RawTable:
    """Dates before times of day. A workbook gives each a meaningless other half."""
    day = table.text(date).str.replace(r"[ T]00:00:00(\.0+)?$", "")
    day = day.str.replace("^([0-9]{4})([0-9]{2})([0-9]{2})$", "$1-$2-$3")
    clock = table.text(time).str.replace(r"^[0-9]{4}-[0-9-]{5} ", "")
    return replace(table, raw=table.raw.with_columns((day + " " + clock).alias(time)))


def _with_times(table: RawTable, column: str, cutoff: datetime | None) -> RawTable:
    if len(table) and not table.raw[column].count():
        raise InputError(
            f"`{column}` is empty in every row of {table.path}. "
            "Events need times: history and evaluation depend on their order."
        )
    table = table.add(time=table.times_or_null(column))
    table = table.reject(table.raw[column].is_null(), "with no time")
    advice = "Give its pattern in `events.time_format`, or the column of its date in `events.date`."
    table = table.reject(
        table.clean["time"].is_null(), "with an unreadable time", column, advice=advice
    )
    advice = "Events need dates, or seconds or milliseconds since 1970."
    early = table.clean["time"] < _EARLIEST
    table = table.reject(early, f"with a time before {_EARLIEST.year}", column, advice=advice)
    late = table.clean["time"] > datetime.now(UTC) + timedelta(microseconds=CLOCK_ERROR)
    table = table.reject(late, IN_THE_FUTURE, column)
    if cutoff and len(table):
        is_before = table.clean["time"] < cutoff.astimezone(UTC)
        table.rejects.rows_read[table.key] -= int((~is_before).sum())
        table = table.keep(is_before)
    return table


def _question_dates(table: RawTable, column: str) -> None:
    """Warn where the events are timed by their date alone, beside a column of times of day."""
    twin = squashed(column).removesuffix("date") + "time"
    clocks = [name for name in table.header if squashed(name) == twin]
    if clocks and table.clean["time"].dt.convert_time_zone(table.zone).dt.time().n_unique() == 1:
        table.rejects.warnings.append(
            f"`{column}` has no time of day. If `{clocks[0]}` has it, set `events.date: {column}` "
            f"and `events.time: {clocks[0]}`."
        )


def _with_kinds(table: RawTable, events: Events, kinds: Kinds) -> RawTable:
    meant: dict[str, str | None] = {}

    def to_kinds(cells: pl.Series) -> pl.Series:
        written = to_labels(cells).fill_null(events.default_kind)
        meant.update({each: events.kind_named(each) for each in written})
        return written.replace_strict(meant, return_dtype=pl.String)

    table = table.add(kind=table.coded(kinds.column, to_kinds))
    if others := sorted(each for each, kind in meant.items() if kind is None):
        problem = f"`{kinds.column}` has kinds that `events.kind.weights` lacks: "
        problem += ", ".join(table.quote(kinds.column, each) for each in others[:10])
        if len(others) == len(meant):
            raise InputError(f"{problem}. It has no others.")
        table.rejects.warnings.append(f"{problem}. Their rows are set aside.")
    return table


def _question_items(table: RawTable, column: str, listing: ItemTable | None) -> None:
    ids = table.values["item"]
    if listing:
        unknown = ids.filter(~ids.is_in(listing.items["id"].implode()))
        ids = pl.concat([unknown, listing.items["id"].str.extract("^([^,;|]*)$").drop_nulls()])
    refuse_unsplit_lists(table, column, ids)


def _question_placeholders(table: RawTable, name: str, column: str) -> None:
    ids = table.values[name]
    short = ids.filter(ids.str.len_bytes() <= LONGEST_PLACEHOLDER)
    if len(odd := short.filter(is_placeholder(short))) and (rows := table.is_in(name, odd)).any():
        table.rejects.warnings.append(
            f"{table.cite(rows)}: `{column}` is a word that often means no value, which is read as "
            f"an id. If it means no {name}, list it under `events.missing`. "
            f"({rows.sum():,} of {len(table):,} rows)"
        )
