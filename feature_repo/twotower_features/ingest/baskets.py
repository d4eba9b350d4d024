"""Events whose item cell is a list: one event for each item."""

from dataclasses import replace
from functools import reduce
from operator import or_

import polars as pl

from twotower_core.errors import InputError
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.headers import names_a_word_list, squashed
from twotower_features.ingest.values.cells import to_labels
from twotower_features.ingest.values.nested import fields_of, holds_records, parsed

# Unlike `[test]` or `{3F2504E0-...}`, which may be ids.
_SURELY_A_LIST = r"""(?sx) ^ \[ ( ["'{\[].* | Row\(.* | [^\[\]]*,[^\[\]]* | [\d\s.]* ) \] $
    | ^ \{ [^{}]*,[^{}]* \} $ | ^ c? \( ["'] .* \) $"""
_STARTS = ("[", "{", "(", "c(")
_HIVE_SEPARATOR = "\x02"
_SEPARATORS = ",;|" + _HIVE_SEPARATOR
_SAMPLE = 10_000


def goes_with(column: str, item: str) -> bool:
    """Whether a column is the item's, or another field of the item's records."""
    return squashed(column) == squashed(item) or _parent(column) == _parent(item) != ""


def one_row_for_each_item(table: RawTable, item: str, value: str | None) -> RawTable:
    """Fields of the same records, such as `items.price`, go with their item.

    Any other `value` is the whole basket's, and is shared out evenly.
    """
    if item not in table or (items := _as_lists(table.raw[item])) is None:
        return table
    if holds_records(items.dtype):
        fields = [f"`{item}{path}`" for path in fields_of({"": items.dtype}) if path]
        raise InputError(
            f"`{item}` holds records. In `events.item`, name the field that is the item's id: "
            + " or ".join(fields[:8])
        )
    is_empty = (items.list.len() == 0) | (items.is_null() & table.raw[item].dtype.is_nested())
    table = table.skip(is_empty, "with an empty list of items")
    items = items.filter(~is_empty.fill_null(False))
    sizes = items.list.len().fill_null(0)
    siblings = [
        column
        for column in table.raw
        if isinstance(column.dtype, pl.List) and goes_with(column.name, item)
        if (column.list.len().fill_null(0) == sizes).all()
    ]
    lists = {column.name: column for column in siblings} | {item: items}
    raw = table.raw.with_columns(**lists)
    if value and value in table and value not in lists:
        raw = raw.with_columns((table.numbers(value) / sizes.clip(1)).alias(value))
    raw = raw.explode(list(lists), empty_as_null=True)
    table.rejects.rows_read[table.key] += raw.height - len(table)
    table = replace(table, raw=raw, has_baskets=True)
    return one_row_for_each_item(table, item, None) if raw[item].dtype.is_nested() else table


def refuse_unsplit_lists(table: RawTable, column: str, ids: pl.Series) -> None:
    """Refuse ids such as `a, b` that are lists. An item's name may hold a comma too.

    In lists, and not in names, what comes later in one cell comes first in another, or else the
    parts are codes of one form.
    """
    for separator in "" if table.has_baskets else _SEPARATORS:
        if not ids.str.contains(separator, literal=True).any():
            continue
        parts = ids.str.split(separator).list.eval(pl.element().str.strip_chars())
        firsts = parts.list.first().implode()
        joined = parts.list.len() > 1
        several = parts.filter(joined)
        later = several.list.slice(1)
        is_list = later.list.eval(pl.element().is_in(pl.lit(firsts))).list.any()
        forms = pl.element().str.replace_all("[0-9]+", "0")
        is_code = several.list.eval(forms).list.unique()
        is_list |= (is_code.list.len() == 1) & is_code.list.first().str.contains(r"^\S*0\S*$")
        are_ids = several.list.eval(pl.element().is_in(pl.lit(ids.implode())))
        if is_list.sum() > max(1, len(is_list) / 2) or are_ids.list.all().all():
            rows = to_labels(table.raw[column]) == ids.filter(joined).filter(is_list).min()
            raise InputError(
                f"{table.cite(rows, column)}, which looks like a list of items. For one event "
                f'for each, set `events.compute: {{{column}: string_split("{column}", '
                f"'{separator}')}}`. If it is one item, compute `list_value(\"{column}\")`."
            )


def _as_lists(column: pl.Series) -> pl.Series | None:
    """The column as lists, or None if it has plain ids."""
    if isinstance(column.dtype, pl.Array):
        return column.arr.to_list()
    if column.dtype != pl.String:
        return column if isinstance(column.dtype, pl.List) else None
    if names_a_word_list(column.name):
        return column.str.split(" ")
    if column.head(_SAMPLE).str.contains(_HIVE_SEPARATOR, literal=True).any():
        return column.str.split(_HIVE_SEPARATOR)
    bracketed = column.filter(reduce(or_, map(column.str.starts_with, _STARTS)))
    if not bracketed.str.contains(_SURELY_A_LIST).any():
        return None
    lists = parsed(column)
    if holds_records(lists.dtype):
        return lists
    if isinstance(lists.dtype, pl.List) and lists.dtype.inner.is_nested():
        raise InputError(
            f"`{column.name}` holds lists of lists. Take the ids out in `events.compute`."
        )
    alone = column.reshape((-1, 1)).arr.to_list()
    return lists.cast(pl.List(pl.String)).zip_with(lists.is_not_null(), alone)


def _parent(name: str) -> str:
    return squashed(name.rpartition(".")[0])
