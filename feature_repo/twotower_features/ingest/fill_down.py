"""Giving every row of an order or a product what the export wrote on its first row only."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import polars as pl

from twotower_core.spec.tables import FillDown
from twotower_features.ingest.raw_table import RawTable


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
    table: RawTable, *, once: Collection[str] = (), alike: Sequence[str] = ()
) -> FillDown | None:
    """What a table with continuation rows needs: the columns that none of those rows has.

    The columns in `once` are meant to be given once for a group. The rows of a group do not differ
    in the columns of `alike`.
    """
    if not (by := table.continued_by):
        return None
    raw = table.raw
    continues = raw[by].is_not_null() & ~raw[by].is_first_distinct()
    for column in (raw[name] for name in alike if name in raw):
        if (continues & (column != column.forward_fill().shift())).any():
            return None
    leads = ~continues & raw[by].is_not_null() & raw[by].is_duplicated()
    columns = tuple(
        name
        for name in table.columns
        if name not in once
        and raw[name].filter(leads).count()
        and not raw[name].filter(continues).count()
    )
    return FillDown(by=(by,), columns=columns) if columns else None
