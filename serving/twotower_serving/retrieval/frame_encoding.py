"""From a frame of requests to what the model reads, under the rules of a single request."""

from datetime import UTC, datetime
from typing import Any

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import to_micros, to_utc
from twotower_core.data.columns import lost_digits
from twotower_core.data.dataset import TIME
from twotower_core.data.feature_kinds import CATEGORY, KINDS, NUMBER, TEXT, FeatureKind
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.errors import InputError
from twotower_core.spec.signature import Signature
from twotower_serving.retrieval.request_encoding import group_code
from twotower_serving.retrieval.requests import RecommendRequest

# With `time` and the context features, these are the columns that a request may have.
REQUEST_COLUMNS: dict[str, FeatureKind] = {
    "user_id": CATEGORY,
    "lat": NUMBER,
    "lon": NUMBER,
    "max_km": NUMBER,
    "query": TEXT,
    "group": CATEGORY,
}


def to_frame(rows: Any) -> pl.DataFrame:
    """A polars frame from one of pandas or polars, a dict of lists or a list of dicts."""
    try:
        return pl.DataFrame(rows, infer_schema_length=None)
    except (TypeError, ValueError, pl.exceptions.PolarsError) as error:
        problem = str(error).partition("\n")[0]
        raise InputError(f"The rows are not a table with one type a column: {problem}") from None


def column_of(frame: pl.DataFrame, name: str, kind: FeatureKind) -> pl.Series:
    """A normalized column, which is all null if the frame lacks it."""
    if name not in frame or not frame[name].count():
        return pl.repeat(None, frame.height, dtype=kind.dtype, eager=True).alias(name)
    try:
        return kind.column(frame[name]).alias(name)
    except ValueError as error:
        raise InputError(f"The column `{name}` {error}.") from None


def ids_of(frame: pl.DataFrame, name: str) -> pl.Series:
    """A normalized column of ids."""
    if lost_digits(frame[name]).any():
        raise InputError(
            f"The column `{name}` has ids that lost digits as floats. Give it as text."
        )
    return column_of(frame, name, CATEGORY)


def encode_frame(
    frame: pl.DataFrame, signature: Signature, catalogue: Catalogue
) -> tuple[Requests, pl.Series]:
    """The requests of a frame that has `user_id`, and whether each gave a time."""
    table = pl.DataFrame([column_of(frame, *column) for column in REQUEST_COLUMNS.items()])
    table = table.with_columns(time=_times(frame, signature.timezone))
    _validate(table)
    group = catalogue.shelves.codes(table["group"])
    for name in table["group"].filter(group == NO_GROUP).drop_nulls().head(1):
        group_code(name, catalogue)

    inputs = signature.events
    context = {
        f"{inputs.prefix}.{name}": column_of(frame, name, KINDS[kind])
        for name, kind in inputs.features.items()
    }
    requests = Requests(
        time=table["time"].dt.epoch("us").fill_null(to_micros(datetime.now(UTC))).to_numpy(),
        lat=table["lat"].to_numpy(),
        lon=table["lon"].to_numpy(),
        max_km=table["max_km"].fill_null(np.inf).cast(pl.Float32).to_numpy(),
        group=group,
        columns=context | ({"query": table["query"]} if table["query"].count() else {}),
    )
    return requests, table["time"].is_not_null()


def _times(frame: pl.DataFrame, timezone: str) -> pl.Series:
    if "time" not in frame or not frame["time"].count():
        return pl.repeat(None, frame.height, dtype=TIME, eager=True)
    time = frame["time"]
    if time.dtype == pl.String:  # As JSON carries them.
        try:
            time = time.str.to_datetime(time_unit="us")
        except pl.exceptions.PolarsError:
            raise InputError(
                "The column `time` should hold datetimes, all written alike."
            ) from None
    if not isinstance(time.dtype, pl.Datetime):
        raise InputError(f"The column `time` should hold datetimes, not {time.dtype}.")
    return to_utc(time, timezone)


def _validate(table: pl.DataFrame) -> None:
    """Parse as single requests the only rows that can break a rule if any does.

    They hold each column's extremes, and each pattern of empty cells.
    """
    if table.is_empty():
        return
    sizes = table.with_columns(pl.col(pl.String).str.len_chars())
    extremes = {row or 0 for column in sizes for row in (column.arg_min(), column.arg_max())}
    patterns = table.select(pl.struct(pl.all().is_null()).arg_unique()).to_series()
    for row in sorted({*extremes, *patterns}):
        given = {
            key: value for key, value in table.row(row, named=True).items() if value is not None
        }
        try:
            RecommendRequest.parse(given)
        except InputError as error:
            raise InputError(f"Request {row + 1}: {error}") from None
