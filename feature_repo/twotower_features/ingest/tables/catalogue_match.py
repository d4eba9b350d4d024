"""Matching events with the catalogue. An id that it lacks was delisted, or is a fault."""

import polars as pl

from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.tables.items_and_users import ItemTable
from twotower_features.ingest.values.codes import Coded

UNLISTED = "with an item that is not in the catalogue"

_MOST_DELISTED = 0.9  # Of the events. With more, the catalogue is of other items altogether.


def set_aside_unlisted(table: RawTable, column: str, ids: pl.Series, among: int) -> None:
    """Set aside a table of events whose item is not among the catalogue's `ids`.

    They are those that were found `among` so many.
    """
    items = table.coded(column, lambda ids: ids)
    if (faulty := _mismatched(items, ids, among)).any():
        first = items.values.gather(items.codes.filter(faulty).head(1))
        alike = ids.filter(_loosely(ids).is_in(_loosely(first).implode()))
        advice = (
            f"The catalogue has `{alike[0]}`, but ids must be written alike, "
            "with their leading zeros."
            if len(alike)
            else f"The catalogue's ids look like `{ids[0]}`."
        )
        table = table.reject(faulty, UNLISTED, column, advice=advice)
    if len(table):
        every = pl.repeat(True, len(table), eager=True)
        table.rejects.warnings.append(
            f"{table.cite(every, column)}, an item that is not in the catalogue. It counts as "
            f"delisted, and its events are set aside. ({len(table):,} of {among:,} rows)"
        )
        table.record(every, UNLISTED)


def _mismatched(named: Coded, ids: pl.Series, among: int) -> pl.Series:
    """Which names are missing from some ids by a fault, and not because they were delisted.

    They are the misspelt ones, or all that are missing when hardly any is found.
    """
    is_unknown = ~named.values.is_in(ids.implode())
    unknown = is_unknown.gather(named.codes).fill_null(False)
    if unknown.sum() > _MOST_DELISTED * among:
        return unknown
    is_misspelt = is_unknown & _loosely(named.values).is_in(_loosely(ids).implode())
    return is_misspelt.gather(named.codes).fill_null(False)


def _loosely(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.strip_chars_start("0").str.strip_suffix(".0")


def question_groups(table: RawTable, column: str, listing: ItemTable | None) -> None:
    """Warn of events on shelves that hold no item, or stop if the shelves' ids do not match."""
    if listing is None or "groups" not in listing.items:
        table.rejects.warnings.append(
            "`events.group` narrows nothing until `items.groups` says what is in each group."
        )
        return
    group, known = table.clean["group"], listing.items["groups"].explode().drop_nulls().unique()
    if not (unknown := ~table.is_in("group", known)).any():
        return
    faulty = _mismatched(Coded(group, table.values["group"]), known, group.count())
    rows = faulty if faulty.any() else unknown
    problem = f"{table.cite(rows, column)}, an unknown group: no item of `items.groups` is in it."
    table.doubt(
        rows, group.count(), problem, "Such events count as made on no shelf.", fault=faulty.any()
    )
