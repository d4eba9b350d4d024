"""The journal's entries: how they are stored, and which rows of the tables they stand for."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import orjson
import polars as pl

from twotower_core.spec.signature import EventInputs, Signature
from twotower_features.time_precision import Precision

_KEY = {
    "user": pl.String,
    "time": pl.Int64,
    "item": pl.String,
    "kind": pl.String,
    "retracted": pl.Boolean,
}


class Entry(NamedTuple):
    """A live event or a retraction. It is stored as a JSON array of these fields."""

    user: str
    time: int
    item: str
    kind: str
    retracted: bool
    lat: float | None = None
    lon: float | None = None
    session: str | None = None
    query: str | None = None
    value: float | None = None

    @property
    def member(self) -> str:
        """The entry as a member of `LIVE_EVENTS`."""
        return orjson.dumps([*self], option=orjson.OPT_SERIALIZE_NUMPY).decode()


def parse_entries(members: str | None) -> list[Entry]:
    """The entries of some members joined by commas."""
    return [Entry(*fields) for fields in orjson.loads(f"[{members}]")] if members else []


def entry_table(members: Sequence[str]) -> pl.DataFrame:
    """Each `member` with its entry's `user`, `time`, `item`, `kind` and `retracted`."""
    keys = [orjson.loads(member)[: len(_KEY)] for member in members]
    entries = pl.DataFrame(keys, schema=_KEY, orient="row")
    return entries.with_columns(member=pl.Series(members, dtype=pl.String))


def kinds_under(events: EventInputs, names: pl.Series) -> pl.Series:
    """The kind that each name stands for, or null. Where there are no kinds, every name counts."""
    meant = {
        name: events.kind_named(name) if events.kind else events.default_kind
        for name in names.drop_nulls().unique()
    }
    return names.replace_strict(meant, default=None, return_dtype=pl.String)


class Matches(TypedDict):
    member: pl.Series  # Of each entry that stands for an event.
    row: pl.Series  # Of each event that an entry stands for.


def matches(
    entries: pl.DataFrame, events: pl.DataFrame, signature: Signature, precision: Precision
) -> Matches:
    """Which entries and which rows of the tables are the same events."""
    if entries.is_empty():
        return Matches(member=pl.Series(dtype=pl.String), row=pl.Series(dtype=pl.UInt32))
    rows = events.select("user", "item", "kind", pl.col("time").dt.epoch("us")).with_row_index()
    rows = rows.join(entries, on=["user", "item"], how="semi").drop_nulls(["time", "kind"])
    both = pl.concat(each.select("user", "item", "kind") for each in (entries, rows))
    kinds = both["kind"]
    both = both.with_columns(kind=kinds_under(signature.events, kinds).fill_null(kinds))
    keys = both.with_row_index().select(pl.first("index").over(both.columns)).to_series().to_numpy()
    is_held, is_sent = precision.matches(
        keys[: len(entries)],
        entries["time"].to_numpy(),
        keys[len(entries) :],
        rows["time"].to_numpy(),
    )
    return Matches(member=entries["member"].filter(is_held), row=rows["index"].filter(is_sent))
