"""Columns of any type as text, ids, numbers, flags or tags. What cannot be read becomes null."""

from contextlib import suppress

import polars as pl

from twotower_core.data.columns import label_column, lost_digits, text_column
from twotower_core.data.feature_kinds import NUMBER, TAGS
from twotower_core.normalization import PADDING
from twotower_features.ingest.values.nested import as_text, holds_records

_PLACEHOLDERS = ["na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-"]
LONGEST_PLACEHOLDER = max(map(len, _PLACEHOLDERS))
_YES = (
    "true t yes y 1 on active open available enabled published live online instock visible "
    "publish operational"
)
_NO = (
    "false f no n 0 off inactive closed unavailable disabled unpublished draft archived deleted "
    "paused offline outofstock soldout hidden discontinued private closedtemporarily "
    "closedpermanently"
)
_FLAGS = dict.fromkeys(_YES.split(), True) | dict.fromkeys(_NO.split(), False)
# The hexadecimal digits of well-formed UTF-8 that has no control characters but tabs and breaks.
_UTF8 = """(?x) ^ (?: 0[9ad] | [2-6]. | 7[^f] | (?: c[2-9a-f] | d. ) [89ab].
    | (?: e0[ab] | ed[89] | e[^0d][89ab] ) . [89ab].
    | (?: f0[9ab] | f[123][89ab] | f48 ) . [89ab]. [89ab]. )* $"""
_SHORTEST_HASH = 12  # Bytes, as in MongoDB's ids.
_UUID = "^(.{8})(.{4})(.{4})(.{4})(.{12})$"
_NUMBERS = {
    ".": r"^[-+]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?$",
    ",": r"^[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?$",
}


class CellError(Exception):
    """A column cannot be read without a guess. The problem completes `RawTable.cite`'s sentence."""

    def __init__(self, rows: pl.Series, problem: str) -> None:
        super().__init__(problem)
        self.rows = rows


def trimmed(column: pl.Series, missing: tuple[str, ...] = ()) -> pl.Series:
    """Without padding, and null where a cell is blank, NaN or one of the `missing` markers."""
    if isinstance(column.dtype, pl.BaseExtension):
        column = column.ext.storage()
    if isinstance(column.dtype, pl.Categorical | pl.Enum | pl.Null):
        column = column.cast(pl.String)
    if column.dtype == pl.String:
        column = column.str.strip_chars(PADDING)
        return without(column, column.is_in(["", *missing]) if missing else column == "")
    if column.dtype in (pl.Datetime, pl.Date):  # DuckDB's infinity is the largest number.
        ticks = column.to_physical()
        return without(column, ticks.abs() == ticks.upper_bound()[0])
    if column.dtype.is_numeric() and missing:
        markers = pl.Series(missing).cast(pl.Float64, strict=False).drop_nulls()
        column = without(column, column.cast(pl.Float64).is_in(markers.to_list()))
    return without(column, column.is_nan()) if column.dtype.is_float() else column


def trimmed_categories(column: pl.Series, missing: tuple[str, ...]) -> pl.Series:
    """The same for a categorical column, which stays one."""
    values = categories_of(column)
    is_clean = trimmed(values, missing).equals(values, check_names=False)
    return column if is_clean else trimmed(column, missing).cast(column.dtype)


def categories_of(column: pl.Series) -> pl.Series:
    """The text that each code of a categorical column stands for. Some may not be in use."""
    assert isinstance(column.dtype, pl.Categorical)
    return column.dtype.categories.to_series()


def without(column: pl.Series, rows: pl.Series) -> pl.Series:
    """Null in some rows."""
    if not rows.any():
        return column
    return pl.select(pl.when(~rows.fill_null(False)).then(column)).to_series()


def is_placeholder(column: pl.Series) -> pl.Series:
    """Whether each cell is a common way to write "no value", which an id may also be."""
    return as_written(column).str.to_lowercase().is_in(_PLACEHOLDERS)


def as_written(column: pl.Series) -> pl.Series:
    """Any column as text, with lists and records as JSON."""
    dtype = column.dtype
    if dtype.is_nested() or dtype == pl.Object:
        cells = (as_text(cell) for cell in column.to_list())
        return pl.Series(column.name, cells, pl.String)
    if dtype == pl.Duration:  # Databases hand over times of day as these.
        return column.dt.total_microseconds().cast(pl.Datetime).dt.strftime("%T")
    if dtype == pl.Binary:
        with suppress(CellError):
            return from_bytes(column)
        return column.bin.encode("hex")
    return column.cast(pl.String)


def from_bytes(column: pl.Series) -> pl.Series:
    """Bytes as UTF-8 text, or in the usual digits where they are UUIDs or hashes."""
    digits = column.bin.encode("hex")
    is_text = digits.str.contains(_UTF8)
    sizes = column.bin.size().drop_nulls().unique().to_list()
    if is_text.all():
        return trimmed(column.cast(pl.String))
    if len(sizes) == 1 and sizes[0] >= _SHORTEST_HASH and 2 * is_text.sum() < column.count():
        return digits.str.replace(_UUID, "$1-$2-$3-$4-$5")
    problem = "bytes that are neither UTF-8 text nor a UUID or a hash. Export the column as text"
    raise CellError(~is_text, problem)


def to_text(column: pl.Series) -> pl.Series:
    if _is_flat_list(column):
        column = column.cast(pl.List(pl.String)).list.join(", ")
    return text_column(_plain(column))


def to_labels(column: pl.Series) -> pl.Series:
    return label_column(_plain(column))


def to_ids(column: pl.Series) -> pl.Series:
    column = _plain(column)
    if (rounded := lost_digits(column)).any():
        raise CellError(rounded, "an id that lost digits as a float. Export the column as text")
    return label_column(column)


def to_numbers(column: pl.Series, decimal: str | None = None) -> pl.Series:
    """The numbers, under one decimal mark. Without `decimal`, some cell must settle which."""
    numbers = column
    if not (column.dtype.is_numeric() or column.dtype == pl.Boolean):
        text = as_written(column)
        numbers = text.cast(pl.Float64, strict=False)
        if decimal == "," or numbers.null_count() > text.null_count():
            numbers = _typed_numbers(text, decimal)
    return NUMBER.column(numbers)


def to_flags(column: pl.Series) -> pl.Series:
    words = to_labels(column).str.to_lowercase().str.replace_all(r"\b[ _-]\b|_", "")
    return words.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)


def to_tags(column: pl.Series) -> pl.Series:
    is_ready = _is_flat_list(column) or column.dtype.is_numeric()
    try:
        return TAGS.column(column if is_ready else as_written(column))
    except ValueError:
        records = as_written(column).str.contains(":", literal=True)
        problem = "which holds records. Name the field that is the tag, as in `{column}.FIELD`"
        raise CellError(records, problem) from None


def _plain(column: pl.Series) -> pl.Series:
    """Numbers as they are, and any other single value as text."""
    if column.dtype.is_nested() and column.count():
        problem = "a list, where one value is needed. A feature that is a list has the kind `tags`"
        if holds_records(column.dtype):
            problem = "a record, where one value is needed. Name a field, as in `{column}.FIELD`"
        raise CellError(column.is_not_null(), problem)
    if column.dtype == pl.Binary:
        return from_bytes(column)
    return column if column.dtype.is_numeric() else as_written(column)


def _is_flat_list(column: pl.Series) -> bool:
    return isinstance(column.dtype, pl.List | pl.Array) and not column.dtype.inner.is_nested()


def _typed_numbers(text: pl.Series, decimal: str | None) -> pl.Series:
    """Numbers as people write them: `$1,234.50`, `1 234,5 €`, `(12)`, `15%`."""
    text = (
        text.str.normalize("NFKC")
        .str.replace("\N{MINUS SIGN}", "-", literal=True)
        .str.replace_all(r"([0-9])[ '\u2019]([0-9]{3})", "$1$2")
        .str.replace_all(r"([0-9])[ '\u2019]([0-9]{3})", "$1$2")
        .str.replace_all(r"\s*[\p{Sc}%]\s*", "")
        .str.replace(r"^\((.+)\)$|^(.+)-$", "-$1$2")
    )
    point, comma = (text.str.contains(_NUMBERS[mark]) for mark in ".,")
    if decimal is None:
        for_point, for_comma = (point & ~comma).sum(), (comma & ~point).sum()
        either = point & comma & text.str.contains(",", literal=True)
        if for_point == for_comma == 0 and either.any():
            raise CellError(
                either,
                "where the comma could mark decimals or thousands. "
                'Set `{table}.decimal` to "," or "."',
            )
        decimal = "," if for_comma > for_point else "."
    text = without(text, ~(comma if decimal == "," else point))
    text = text.str.replace_all("." if decimal == "," else ",", "", literal=True)
    return text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
