"""One user with thousands of sessions in five hours steers nothing."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import polars as pl
import pytest

from tests.conftest import END
from tests.training.prepared import examples_of, in_market, whole_period
from twotower_core.data.clock import DAY
from twotower_core.data.dataset import Dataset
from twotower_core.model.popularity import Popularity
from twotower_training.evaluation.splitting import default_split, held_out


def with_bot(market, sessions, stores, hours_ago=0):
    """The market with a user who keeps repeating the newest events."""
    events, number = market.dataset.events, pl.int_range(pl.len())
    newest = (
        events.filter(kind="order").sort("time").unique("item", keep="last", maintain_order=True)
    )
    bot = newest.tail(stores)[np.arange(sessions) % stores].with_columns(
        user=pl.lit("bot"),
        session=number.cast(pl.String),
        time=END - timedelta(hours=hours_ago) - number * (timedelta(hours=5) / sessions),
    )
    tables = pl.concat([events, bot]), market.dataset.items, market.dataset.users
    return replace(market, dataset=Dataset.of(market.spec, *tables))


def share_of_bot(market, sessions):
    return (market.log.user_ids.gather(sessions.user) == "bot").mean() or 0


@pytest.mark.parametrize(("sessions", "stores"), [(1500, 1), (5000, 60)])
def test_a_bot_fills_neither_the_held_out_window_nor_its_metric(market, sessions, stores):
    flooded = with_bot(market, sessions, stores)
    split = default_split(flooded)
    assert abs(split - default_split(market)) < 1.5 * DAY
    assert share_of_bot(flooded, held_out(flooded, split)) < 0.04


@pytest.mark.parametrize("stores", [1, 60])
def test_a_bot_is_a_small_part_of_training_and_of_popularity(market, stores):
    flooded = with_bot(market, 5000, stores, hours_ago=24 * 20 + 1)
    examples = examples_of(flooded, default_split(flooded))
    learned = [
        in_market(examples, whole_period(examples, each.period), flooded)
        for each in examples.blocks
    ]
    shares = [share_of_bot(flooded, sessions) for sessions in learned]
    assert 0 < np.average(shares, weights=list(map(len, learned))) < 0.03

    clean, counts = (
        np.expm1(Popularity.of(each, market.end).columns[:, 3]) for each in (market, flooded)
    )
    assert 0 < (counts - clean).max() < 3.01
