"""The four kinds of feature: how each is typed, normalized and cut into tokens."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.columns import by_distinct, label_column, text_column
from twotower_core.data.written_lists import BRACKETED, names_in, parse_written
from twotower_core.normalization import normalize_label, normalize_text
from twotower_core.spec.signature import KindName

WORDS = "words"  # The section of the vocabulary that all text shares.
TAG_SEPARATORS = "|;,"

_WORD = r"\p{Han}|[\w&&\P{Han}]+"
_STEM = 4  # A word's first letters are a token too, so that "pizzas" finds "pizza".


class FeatureKind(ABC):
    """`value` and `column` agree. Both raise `ValueError` with the rest of a sentence."""

    dtype: pl.DataType

    @abstractmethod
    def value(self, given: Any) -> Any:
        """One value as a `Dataset` holds it, or None."""

    @abstractmethod
    def column(self, given: pl.Series) -> pl.Series:
        """A column as a `Dataset` holds it."""

    def tokens(self, column: pl.Series) -> tuple[Ints, pl.Series]:
        """The row that each token of a normalized column comes from, and the tokens."""
        rows = np.arange(len(column))
        if not column.has_nulls():
            return rows, column
        return rows[column.is_not_null().to_numpy()], column.drop_nulls()

    def section(self, feature: str) -> str:
        """The section of the vocabulary that holds a feature's tokens."""
        return feature


class Category(FeatureKind):
    dtype = pl.String()

    def value(self, given: Any) -> str | None:
        return normalize_label(_single(given))

    def column(self, given: pl.Series) -> pl.Series:
        return label_column(_flat(given))


class Number(FeatureKind):
    dtype = pl.Float64()

    def value(self, given: Any) -> float | None:
        if isinstance(_single(given), str):
            raise ValueError("should be a number")
        return float(given) if math.isfinite(given) else None

    def column(self, given: pl.Series) -> pl.Series:
        try:
            numbers = _flat(given).cast(self.dtype)
        except pl.exceptions.InvalidOperationError:
            raise ValueError("should be a number") from None
        return pl.select(pl.when(numbers.is_finite()).then(numbers)).to_series()


class Tags(FeatureKind):
    """From lists, or from text such as `a, b`, `a|b`, `["a", "b"]` and `{a,b}`."""

    dtype = pl.List(pl.String)

    def value(self, given: Any) -> list[str] | None:
        if not isinstance(given, list):
            split: list[str] | None = self.column(pl.Series([given])).to_list()[0]
            return split
        return list(dict.fromkeys(filter(None, map(normalize_label, given)))) or None

    def column(self, given: pl.Series) -> pl.Series:
        is_list = isinstance(given.dtype, pl.List | pl.Array)
        lists = given.cast(pl.List(given.dtype.inner)) if is_list else _split(text_column(given))  # type: ignore[attr-defined]
        rows, tags = _flattened(lists)
        pairs = pl.DataFrame({"row": rows, "tag": label_column(_flat(tags))}).drop_nulls()
        distinct = pairs.group_by("row").agg(pl.col("tag").unique(maintain_order=True))
        every_row = pl.DataFrame({"row": np.arange(len(given))})
        return every_row.join(distinct, "row", "left", maintain_order="left")["tag"].alias(
            given.name
        )

    def tokens(self, column: pl.Series) -> tuple[Ints, pl.Series]:
        rows, tags = _flattened(column)
        kept, tags = super().tokens(tags)
        return rows[kept], tags


class Text(FeatureKind):
    dtype = pl.String()

    def value(self, given: Any) -> str | None:
        return normalize_text(_single(given))

    def column(self, given: pl.Series) -> pl.Series:
        return text_column(_flat(given))

    def tokens(self, column: pl.Series) -> tuple[Ints, pl.Series]:
        rows, words = _flattened(column.str.to_lowercase().str.extract_all(_WORD))
        return np.tile(rows, 2), pl.concat([words, words.str.head(_STEM)])

    def section(self, feature: str) -> str:
        return WORDS


CATEGORY, NUMBER, TAGS, TEXT = Category(), Number(), Tags(), Text()
KINDS: dict[KindName, FeatureKind] = {
    "category": CATEGORY,
    "number": NUMBER,
    "tags": TAGS,
    "text": TEXT,
}


def _single(given: Any) -> Any:
    if isinstance(given, list):
        raise ValueError("takes one value, not a list")
    return given


def _flat(given: pl.Series) -> pl.Series:
    if given.dtype.is_nested() or given.dtype == pl.Object:
        raise ValueError("takes one value, not a list")
    return given


def _flattened(lists: pl.Series) -> tuple[Ints, pl.Series]:
    """The row of each element of some lists, and the elements."""
    rows = np.arange(len(lists)).repeat(lists.list.len().fill_null(0).to_numpy())
    return rows, lists.explode(empty_as_null=False, keep_nulls=False)


def _split(text: pl.Series) -> pl.Series:
    """Lists from text in brackets, or from text cut at the column's commonest separator."""
    separator = max(TAG_SEPARATORS, key=lambda each: text.str.contains(each, literal=True).sum())
    lists, is_bracketed = text.str.split(separator), text.str.contains(BRACKETED)
    if text.str.contains(escaped := f"\\{separator}", literal=True).any():  # As WooCommerce has it.
        parts = text.str.extract_all(rf"(?:\\[{separator}]|[^{separator}])+")
        lists = parts.list.eval(pl.element().str.replace_all(escaped, separator, literal=True))
    if not is_bracketed.any():
        return lists

    def tags(cells: list[str]) -> pl.Series:
        names = (names_in(parse_written(cell)) for cell in cells)
        return pl.Series([list(map(normalize_label, each)) for each in names], dtype=TAGS.dtype)

    return by_distinct(text, tags).zip_with(is_bracketed, lists)
