"""Matching events with the catalogue. An id that it lacks was delisted, or is a fault."""

import polars as pl

from twotower_core.data.dataset import EVENT_KEY
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.tables.items_and_users import ItemTable
from twotower_features.ingest.values.cells import without

_MOST_DELISTED = 0.9  # Of the events. With more, the catalogue is of other items altogether.


def in_catalogue(
    table: RawTable, column: str, listing: ItemTable | None
) -> tuple[RawTable, pl.DataFrame]:
    """The settled rows whose item is in the catalogue, and the keys of the delisted items' rows."""
    if listing:
        ids = listing.items["id"]
        table = table.add(listed=table.clean["item"].is_in(ids.implode()))
    if not listing or table.clean["listed"].all():
        return table.settle(), event_keys(table).with_columns(left_out=False).clear()
    table = table.add(
        left_out=table.clean["item"].is_in(listing.left_out.implode()) & ~table.clean["listed"]
    )

    reason = "with an item that is not in the catalogue"
    items = without(table.clean["item"], table.clean["left_out"])
    if (faulty := _mismatched(items, ids)).any():
        alike = ids.filter(_loosely(ids).is_in(_loosely(items.filter(faulty).head(1)).implode()))
        advice = (
            f"The catalogue has `{alike[0]}`, but ids must be written alike, "
            "with their leading zeros."
            if len(alike)
            else f"The catalogue's ids look like `{ids[0]}`."
        )
        table = table.reject(faulty, reason, column, advice=advice)
    table = table.settle()

    gone = (
        event_keys(table)
        .with_columns(table.clean["left_out"])
        .filter(~table.clean["listed"])
        .unique()
    )
    table = table.skip(table.clean["left_out"], "with an item left out by `items.where`")
    if (delisted := ~table.clean["listed"]).any():
        table.rejects.warnings.append(
            f"{table.cite(delisted, column)}, an item that is not in the catalogue. It counts as "
            f"delisted, and its events are set aside. ({delisted.sum():,} of {len(table):,} rows)"
        )
    table = table.skip(delisted, reason)
    return table if len(table) else table.settle(), gone


def _mismatched(named: pl.Series, ids: pl.Series) -> pl.Series:
    """Which names are missing from some ids by a fault, and not because they were delisted.

    They are the misspelt ones, or all that are missing when hardly any is found.
    """
    unknown = ~named.is_in(ids.implode()).fill_null(True)
    if unknown.sum() > _MOST_DELISTED * named.count():
        return unknown
    distinct = named.filter(unknown).unique()
    misspelt = distinct.filter(_loosely(distinct).is_in(_loosely(ids).implode()))
    return named.is_in(misspelt.implode()).fill_null(False)


def _loosely(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.strip_chars_start("0").str.strip_suffix(".0")


def event_keys(table: RawTable) -> pl.DataFrame:
    """The columns of `EVENT_KEY` that the table has."""
    return table.clean.select(name for name in EVENT_KEY if name in table.clean)


def question_groups(table: RawTable, column: str, listing: ItemTable | None) -> None:
    """Warn of events on shelves that hold no item, or stop if the shelves' ids do not match."""
    if listing is None or "groups" not in listing.items:
        table.rejects.warnings.append(
            "`events.group` narrows nothing until `items.groups` says what is in each group."
        )
        return
    group, known = table.clean["group"], listing.items["groups"].explode().drop_nulls().unique()
    if not (unknown := ~group.is_in(known.implode())).any():
        return
    faulty = _mismatched(group, known)
    rows = faulty if faulty.any() else unknown
    problem = f"{table.cite(rows, column)}, an unknown group: no item of `items.groups` is in it."
    table.doubt(
        rows, group.count(), problem, "Such events count as made on no shelf.", fault=faulty.any()
    )
