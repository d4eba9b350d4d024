"""Normalizing whole columns. Only the few distinct cells that may change go through Python."""

from collections.abc import Callable

import polars as pl

from twotower_core.normalization import EXACT_FLOATS, normalize_label, normalize_text

_MAY_CHANGE = r"[^ -~]|^ | $|^$|[.,]0+$"


def text_column(column: pl.Series) -> pl.Series:
    """`normalize_text` of every cell."""
    return _normalized(column, normalize_text)


def label_column(column: pl.Series) -> pl.Series:
    """`normalize_label` of every cell."""
    return _normalized(column, normalize_label)


def by_distinct(text: pl.Series, convert: Callable[[list[str]], pl.Series]) -> pl.Series:
    """A conversion that needs Python, applied once to each distinct cell. Nulls stay null."""
    distinct = text.drop_nulls().unique()
    codes = text.cast(pl.Enum(distinct)).to_physical()
    return convert(distinct.to_list()).gather(codes).alias(text.name)


def lost_digits(ids: pl.Series) -> pl.Series:
    """Whether each id is a float too large to be exact, or a spreadsheet's rendering of one."""
    if ids.dtype.is_float():
        return ids.fill_nan(None).abs() >= (EXACT_FLOATS if ids.dtype == pl.Float64 else 2**24)
    if ids.dtype == pl.String:
        return ids.str.contains(r"^\d[.,]\d+[eE]\+\d+$")
    return pl.repeat(False, len(ids), eager=True)


def _normalized(column: pl.Series, normalize: Callable[[str | float], str | None]) -> pl.Series:
    if column.dtype.is_integer():
        return column.cast(pl.String)
    if column.dtype.is_float():
        distinct = column.drop_nulls().unique()
        texts = [normalize(float(shortest)) for shortest in distinct.cast(pl.String)]
        return column.replace_strict(distinct, pl.Series(texts, dtype=pl.String)).cast(pl.String)
    column = column.cast(pl.String)
    odd = column.filter(column.str.contains(_MAY_CHANGE)).unique()
    if odd.is_empty():
        return column
    return column.replace(odd, pl.Series(list(map(normalize, odd.to_list())), dtype=pl.String))
