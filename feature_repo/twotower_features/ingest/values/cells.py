"""Columns of any type as text, ids, numbers, flags or tags. What cannot be read becomes null."""

import polars as pl

from twotower_core.data.columns import label_column, lost_digits, text_column
from twotower_core.data.feature_kinds import NUMBER, TAGS
from twotower_core.normalization import PADDING

_PLACEHOLDERS = ["na", "n/a", "#n/a", "nan", "nat", "null", "none", "\\n", "-"]
_FLAGS = {
    **dict.fromkeys(["true", "t", "yes", "y", "1", "on", "active", "open", "available"], True),
    **dict.fromkeys(["false", "f", "no", "n", "0", "off", "inactive", "closed"], False),
    "unavailable": False,
}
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
    if column.dtype in (pl.Categorical, pl.Enum, pl.Null):
        column = column.cast(pl.String)
    if column.dtype == pl.String:
        column = column.str.strip_chars(PADDING)
        return without(column, column.is_in(["", *missing]) if missing else column == "")
    if column.dtype.is_numeric() and missing:
        markers = pl.Series(missing).cast(pl.Float64, strict=False).drop_nulls()
        column = without(column, column.cast(pl.Float64).is_in(markers.to_list()))
    return without(column, column.is_nan()) if column.dtype.is_float() else column


def without(column: pl.Series, rows: pl.Series) -> pl.Series:
    """Null in some rows."""
    if not rows.any():
        return column
    return pl.select(pl.when(~rows.fill_null(False)).then(column)).to_series()


def is_placeholder(column: pl.Series) -> pl.Series:
    """Whether each cell is a common way to write "no value", which an id may also be."""
    return as_written(column).str.to_lowercase().is_in(_PLACEHOLDERS)


def as_written(column: pl.Series) -> pl.Series:
    dtype = column.dtype
    if _is_flat_list(column):
        return column.cast(pl.List(pl.String)).list.join(", ")
    if dtype.is_nested() or dtype == pl.Object:
        cells = (None if cell is None else str(cell) for cell in column.to_list())
        return pl.Series(column.name, cells, pl.String)
    if dtype == pl.Duration:  # Databases hand over times of day as these.
        return column.dt.total_microseconds().cast(pl.Datetime).dt.strftime("%T")
    if dtype == pl.Binary:
        digits = column.bin.encode("hex")
        if not digits.str.contains("^([2-7].)*$").all():  # Not text, so most likely UUIDs.
            return digits.str.replace(_UUID, "$1-$2-$3-$4-$5")
    return column.cast(pl.String)


def to_text(column: pl.Series) -> pl.Series:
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
    words = to_labels(column).str.to_lowercase()
    return words.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)


def to_tags(column: pl.Series) -> pl.Series:
    return TAGS.column(column if _is_flat_list(column) else _plain(column))


def _plain(column: pl.Series) -> pl.Series:
    """Numbers as they are, and anything else as text."""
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
