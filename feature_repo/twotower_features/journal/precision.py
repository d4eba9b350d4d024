"""When a live event and a row of the tables are the same event, though their times differ.

An export often keeps whole seconds, minutes or days of a time that was sent in full, and a client
may send whole seconds of a time that the tables keep in full.
"""

from typing import Any

import polars as pl

from twotower_core.data.clock import DAY, MINUTE, SECOND
from twotower_features.online.database import Database

_NOTE = "precision"


def precision_of(times: pl.Series, timezone: str) -> int:
    """A day, a minute or a second: the coarsest unit that all these times are whole numbers of."""
    if times.is_empty() or (times.dt.epoch("us").to_numpy() % MINUTE).any():
        return SECOND
    local = times.dt.convert_time_zone(timezone).dt.replace_time_zone(None)
    return MINUTE if (local.dt.epoch("us").to_numpy() % DAY).any() else DAY


def window(live: Any, precision: int) -> tuple[Any, Any]:
    """The times that the tables may give an event sent with the time `live`, both excluded."""
    return live - precision, live + SECOND


def stored_precision(database: Database) -> int:
    return int(database.note(_NOTE) or SECOND)


def store_precision(database: Database, precision: int) -> None:
    if precision != stored_precision(database):
        database.set_note(_NOTE, str(precision))
