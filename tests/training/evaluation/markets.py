"""Markets written out event by event."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import polars as pl

from twotower_core.data.clock import to_micros
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.spec import Spec

START = datetime(2024, 1, 1, tzinfo=UTC)


def day(number):
    return to_micros(START + timedelta(days=number))


def market_of(events, items=None, *, keys=None, **sections):
    """Each event is a user, an item and a day, and perhaps a dict of more columns."""
    rows = [
        {"user": user, "item": item, "time": START + timedelta(days=days)} | dict(*more)
        for user, item, days, *more in events
    ]
    table = {"path": "events.csv", "user": "customer", "item": "store", "time": "at"} | (keys or {})
    spec = Spec.parse({"name": "test", "events": table, **sections}, Path())
    events = pl.from_dicts(rows, infer_schema_length=None)
    return Market(spec, Dataset.of(spec, events, items and pl.from_dicts(items)))


def ids(market, feeds):
    names = market.catalogue.ids.gather(feeds.rows).to_list()
    return [names[start:end] for start, end in zip(feeds.offsets, feeds.offsets[1:], strict=False)]
