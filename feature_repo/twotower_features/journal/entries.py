"""The journal's entries: how they are stored, and which rows of the tables they stand for."""

from collections.abc import Sequence
from typing import NamedTuple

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


def matches(
    entries: pl.DataFrame, events: pl.DataFrame, signature: Signature, precision: Precision
) -> pl.DataFrame:
    """Each entry's `member` with the `row` of each event that it stands for."""
    if entries.is_empty():
        return pl.DataFrame(schema={"member": pl.String, "row": pl.UInt32})
    after, before = precision.window(entries["time"].to_numpy())
    sent = entries.select("member", "user", "item", "kind", after=after, before=before)
    rows = events.select("user", "item", stored_kind="kind", stored=pl.col("time").dt.epoch("us"))
    pairs = rows.with_row_index("row").lazy().join(sent.lazy(), on=["user", "item"])
    near = pairs.filter(pl.col("stored").is_between("after", "before", closed="none")).collect()
    ours, theirs = (
        kinds_under(signature.events, near[column]).fill_null(near[column])
        for column in ("kind", "stored_kind")
    )
    return near.filter(ours == theirs).select("member", "row")
