"""Giving every row of an order or a product what the export wrote on its first row only."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import reduce
from operator import and_

import polars as pl

from twotower_core.spec.tables import Events, FillDown
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.rejects import FILE
from twotower_features.ingest.sources.headers import squashed


def filled(table: RawTable, fill: FillDown) -> RawTable:
    """A row with an empty `by` is in no group, or in the one above if `by` is to be filled too."""
    raw = table.raw.with_columns(pl.col(set(fill.by) & set(fill.columns)).forward_fill())
    by = [pl.nth(raw.get_column_index(name)) for name in fill.by]
    in_group = pl.all_horizontal(each.is_not_null() for each in by)
    columns = (pl.nth(raw.get_column_index(name)) for name in dict.fromkeys(fill.columns))
    firsts = (
        pl.coalesce(each, pl.when(in_group).then(each.drop_nulls().first().over(by)))
        for each in columns
    )
    return replace(table, raw=raw.with_columns(firsts))


def implied_fill(
    table: RawTable,
    *,
    once: Collection[str] = (),
    alike: Sequence[str] = (),
    id_column: str | None = None,
) -> FillDown | None:
    """What a table with continuation rows needs: the columns that none of those rows has.

    The columns in `once` make up a total, and are left alone unless a part of it is on every row.
    The rows of a group do not differ in the columns of `alike`. Rows with one id are versions of
    one thing, and do not continue each other.
    """
    if not (by := table.continued_by) or squashed(by) == squashed(id_column or ""):
        return None
    raw, continues = table.raw, continuation_rows(table, [by])
    for column in (raw[name] for name in alike if name in raw):
        if (continues & (column != column.forward_fill().shift())).any():
            return None
    leads = ~continues & continues.shift(-1, fill_value=False)
    columns = [
        name
        for name in table.columns
        if name != id_column
        if raw[name].filter(leads).count() and not raw[name].filter(continues).count()
    ]
    if not any(raw[name].filter(continues).count() for name in once if name in raw):
        columns = [name for name in columns if name not in once]
    return FillDown(by=(by,), columns=tuple(columns)) if columns else None


def continuation_rows(table: RawTable, by: Sequence[str]) -> pl.Series:
    """Whether each row has the same values of some columns as the row above it in its file."""
    repeats = (table.raw[name] == table.raw[name].shift() for name in (FILE, *by))
    return reduce(and_, repeats).fill_null(False)


def question_partial_orders(table: RawTable, events: Events, columns: Collection[str]) -> None:
    """Warn if a column of `where` seems to be given on only one of an order's lines."""
    order = [events.user, events.time, *filter(None, [events.date])]
    for name in columns:
        if name in (*order, events.item) or not table.raw[name].has_nulls():
            continue
        keys = pl.DataFrame([table.raw[each] for each in dict.fromkeys([*order, events.item])])
        is_given, orders = table.raw[name].is_not_null(), keys.drop(events.item).hash_rows()
        given = orders.filter(is_given).filter(
            keys.hash_rows().filter(is_given).is_first_distinct()
        )
        lacking = ~is_given & table.raw[events.user].is_not_null() & orders.is_in(given.implode())
        if lacking.any() and not given.is_duplicated().any():
            table.rejects.warnings.append(
                f"{table.cite(lacking, name)}, though another line of the same order has it. If it "
                f"is the order's, set `events.fill_down: {{by: [{', '.join(order)}], columns: "
                f"[{name}]}}`, and if not, set that with no columns."
            )
