"""Asking a database for its new rows, which it can tell only by their time."""

import re
from datetime import UTC, date, datetime, timedelta
from typing import Self

import polars as pl
from pydantic import BaseModel

from twotower_core.data.clock import HOUR, to_micros
from twotower_core.spec.tables import Events
from twotower_features.ingest.raw_table import RawTable
from twotower_features.ingest.sources.databases import quoted_name
from twotower_features.ingest.sources.headers import find_column, squashed

_LOOK_BACK = HOUR  # A row may be committed a while after its time.


class Bookmark(BaseModel, frozen=True):
    """A time, and a condition that every row from that time on meets."""

    since: int
    condition: str

    @classmethod
    def of(cls, table: RawTable, events: Events) -> Self | None:
        """The last time in some rows that is well before their end, if SQL can compare with it."""
        at = find_column(table.header, events.time, table.path)
        is_made = (
            events.date
            or events.time_format
            or squashed(events.time) in map(squashed, events.compute)
        )
        if at is None or is_made or not table.raw[events.time].count():
            return None
        cells = table.raw[events.time]
        is_text = cells.dtype == pl.String
        if is_text and not cells.str.contains(r"^\d{4}-\d\d-\d\d").all():
            return None
        if not (is_text or cells.dtype.is_numeric() or cells.dtype in (pl.Datetime, pl.Date)):
            return None
        rows = pl.DataFrame(
            {"cell": cells, "time": table.times_or_null(events.time).dt.epoch("us")}
        )
        time, now = pl.col("time"), to_micros(datetime.now(UTC))
        found = rows.filter(time <= time.filter(time <= now).max() - _LOOK_BACK).top_k(1, by=time)
        if found.is_empty():
            return None
        cell, since = found.row(0)
        if is_text:  # Text is compared as it is spelled, whatever its offset from UTC.
            cell = date.fromisoformat(cell[:10]) - timedelta(days=2)
        name = table.header[at]
        column = name if re.fullmatch("[a-z_][a-z0-9_]*", name) else quoted_name(name)
        value = cell if cells.dtype.is_numeric() else f"'{cell}'"
        return cls(since=since, condition=f"new_rows.{column} >= {value}")

    def narrowed(self, sql: str) -> str:
        """A query of those of another's rows that meet the condition."""
        inner = sql.rstrip().removesuffix(";")
        return f"select * from (\n{inner}\n) new_rows where {self.condition}"
