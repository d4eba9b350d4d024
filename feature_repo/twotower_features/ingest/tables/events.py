"""The table of events."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Self

import numpy as np
import polars as pl

from twotower_core.errors import InputError
from twotower_core.spec.signature import Kinds
from twotower_core.spec.tables import Events
from twotower_features.ingest.assembly import assemble
from twotower_features.ingest.baskets import refuse_unsplit_lists
from twotower_features.ingest.loader import Loader
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import IdTest
from twotower_features.ingest.sources.headers import squashed
from twotower_features.ingest.tables.catalogue_match import (
    in_catalogue,
    key_columns,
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
_CLOCK_ERROR = timedelta(days=1)
_WHO_WHAT_WHEN = ("user", "item", "time")


@dataclass(frozen=True)
class UnusedEvents:
    """The `user`, `item` and `time` of sound events that a `Dataset` leaves out.

    The export still has them, so validation does not count them as lost.
    """

    delisted: pl.DataFrame  # Their item is not in the catalogue.
    left_out: pl.DataFrame  # Their item is left out by `items.where`.
    other_kinds: pl.DataFrame  # Their kind has no weight, or they repeat an event.

    def without(self, is_erased: IdTest) -> Self:
        """Less the events of erased users."""
        return type(self)(*(each.filter(~is_erased(each["user"])) for each in vars(self).values()))

    def __len__(self) -> int:
        return sum(each.height for each in vars(self).values())


def read_events(
    loader: Loader, events: Events, listing: ItemTable | None, cutoff: datetime | None
) -> tuple[pl.DataFrame, pl.DataFrame, UnusedEvents]:
    """The events, sorted by `EVENT_KEY` and unique on it; the items; and the sound events unused.

    Without a catalogue, the items are those of the events.
    """
    table = _assembled(loader, events)
    if events.date:
        table = _with_dates(table, events.date, events.time)
    table = _with_times(table, events.time, cutoff)
    if not events.date and squashed(events.time).endswith("date"):
        _question_dates(table, events.time)
    other_kinds = []
    if events.kind:
        table = _with_kinds(table, events, events.kind)
        unweighted = table.keep(table.clean["kind"].is_null())
        unweighted = unweighted.add(
            user=unweighted.labels(events.user), item=unweighted.labels(events.item)
        )
        other_kinds.append(unweighted.clean.select(_WHO_WHAT_WHEN).drop_nulls())
        table = table.skip(table.clean["kind"].is_null(), "with a kind that has no weight")
    table = table.add_each(
        lambda table: {"user": table.coded(events.user, to_ids)},
        lambda table: {"item": table.coded(events.item, to_ids)},
    )
    advice = f"To leave out guests, set `events.where` to '\"{events.user}\" IS NOT NULL'."
    table = table.reject(table.clean["user"].is_null(), "with no user", advice=advice)
    table = table.reject(table.clean["item"].is_null(), "with no item")
    _question_items(table, events.item, listing)
    table, gone = in_catalogue(table, events.item, listing)
    warn_of_empty(table)

    table = _with_details(table, events, listing)
    _question_placeholders(table, "user", events.user)
    if not listing:
        _question_placeholders(table, "item", events.item)
    order, repeats = _distinct_in_order(table)
    table.rejects.assert_accounted_for(table.key, used=len(order))
    table = replace(table, raw=table.raw.clear())  # It would double the peak of memory.
    unused = UnusedEvents(
        delisted=gone.filter(~pl.col("left_out")).select(_WHO_WHAT_WHEN),
        left_out=gone.filter("left_out").select(_WHO_WHAT_WHEN),
        other_kinds=pl.concat([*other_kinds, table.decoded(repeats, *_WHO_WHAT_WHEN)]),
    )
    return table.decoded(order), listing.items if listing else _items_in(table), unused


def _assembled(loader: Loader, events: Events) -> RawTable:
    keys = ("user", "item", "time", "date", "location", "session", "value", "group")
    varied, few = named("events", events, *keys), named("events", events, "kind", "query")
    categories = {*few, *(name for name, kind in events.features.items() if kind == "category")}
    columns = varied | few | named("events", events, "features")
    lists = tag_columns(events)
    return assemble(
        loader, "events", events, columns, lists=lists, categories=categories - {*varied}
    )


def _with_details(table: RawTable, events: Events, listing: ItemTable | None) -> RawTable:
    def details(table: RawTable) -> dict[str, pl.Series | Coded]:
        columns: dict[str, pl.Series | Coded] = {}
        if events.session:
            sessions = table.raw[events.session]  # Whole numbers become text once in order.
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


def _items_in(table: RawTable) -> pl.DataFrame:
    ids = table.values["item"]
    return ids.filter(np.bincount(table.clean["item"], minlength=len(ids)) > 0).to_frame("id")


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
    late = table.clean["time"] > datetime.now(UTC) + _CLOCK_ERROR
    table = table.reject(late, "with a time in the future", column)
    if cutoff and len(table):
        is_before = table.clean["time"] < cutoff.astimezone(UTC)
        table.rejects.rows_read[table.key] -= int((~is_before).sum())
        table = table.keep(is_before)
        if not len(table):
            raise InputError(f"{table.path} has no events before {cutoff}.")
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


def _distinct_in_order(table: RawTable) -> tuple[pl.Series, pl.Series]:
    """The position of the first row with each key, in order, and those of the other rows."""
    order, is_repeat = stable_order(
        [table.clean[name].to_physical().to_numpy() for name in key_columns(table)]
    )
    positions = pl.Series(order.astype("uint32"))
    repeats = positions.filter(is_repeat)
    if len(repeats):
        rows = pl.repeat(False, len(table), eager=True).scatter(repeats.sort(), True)
        table.record(rows, "with a duplicate of an earlier event")
    return positions.filter(~is_repeat), repeats
