"""Matching events with the catalogue. An id that it lacks was delisted, or is a fault."""

import polars as pl

from twotower_core.data.dataset import EVENT_KEY
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.tables.items_and_users import ItemTable
from twotower_features.ingest.values.cells import without
from twotower_features.ingest.values.codes import Coded

_MOST_DELISTED = 0.9  # Of the events. With more, the catalogue is of other items altogether.


def in_catalogue(
    table: RawTable, column: str, listing: ItemTable | None
) -> tuple[RawTable, pl.DataFrame]:
    """The settled rows whose item is in the catalogue, and the keys of the delisted items' rows."""
    if listing:
        ids = listing.items["id"]
        table = table.add(listed=table.is_in("item", ids))
    if not listing or table.clean["listed"].all():
        keys = table.decoded(pl.Series(dtype=pl.UInt32), *key_columns(table))
        return table.settle(), keys.with_columns(left_out=False).clear()
    table = table.add(left_out=table.is_in("item", listing.left_out) & ~table.clean["listed"])

    reason = "with an item that is not in the catalogue"
    items = Coded(without(table.clean["item"], table.clean["left_out"]), table.values["item"])
    if (faulty := _mismatched(items, ids)).any():
        first = items.values.gather(items.codes.filter(faulty).head(1))
        alike = ids.filter(_loosely(ids).is_in(_loosely(first).implode()))
        advice = (
            f"The catalogue has `{alike[0]}`, but ids must be written alike, "
            "with their leading zeros."
            if len(alike)
            else f"The catalogue's ids look like `{ids[0]}`."
        )
        table = table.reject(faulty, reason, column, advice=advice)
    table = table.settle()

    gone = table.decoded(
        (~table.clean["listed"]).arg_true(), *key_columns(table), "left_out"
    ).unique()
    table = table.skip(table.clean["left_out"], "with an item left out by `items.where`")
    if (delisted := ~table.clean["listed"]).any():
        table.rejects.warnings.append(
            f"{table.cite(delisted, column)}, an item that is not in the catalogue. It counts as "
            f"delisted, and its events are set aside. ({delisted.sum():,} of {len(table):,} rows)"
        )
    table = table.skip(delisted, reason)
    return table if len(table) else table.settle(), gone


def _mismatched(named: Coded, ids: pl.Series) -> pl.Series:
    """Which names are missing from some ids by a fault, and not because they were delisted.

    They are the misspelt ones, or all that are missing when hardly any is found.
    """
    is_unknown = ~named.values.is_in(ids.implode())
    unknown = is_unknown.gather(named.codes).fill_null(False)
    if unknown.sum() > _MOST_DELISTED * named.codes.count():
        return unknown
    is_misspelt = is_unknown & _loosely(named.values).is_in(_loosely(ids).implode())
    return is_misspelt.gather(named.codes).fill_null(False)


def _loosely(ids: pl.Series) -> pl.Series:
    return ids.str.to_lowercase().str.strip_chars_start("0").str.strip_suffix(".0")


def key_columns(table: RawTable) -> list[str]:
    """The columns of `EVENT_KEY` that the table has."""
    return [name for name in EVENT_KEY if name in table.clean]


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
    faulty = _mismatched(Coded(group, table.values["group"]), known)
    rows = faulty if faulty.any() else unknown
    problem = f"{table.cite(rows, column)}, an unknown group: no item of `items.groups` is in it."
    table.doubt(
        rows, group.count(), problem, "Such events count as made on no shelf.", fault=faulty.any()
    )
