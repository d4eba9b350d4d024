from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings

from tests.training.evaluation.markets import day, market_of
from tests.training.prepared import examples_of, in_market, whole_period
from tests.worlds import allowed, items_frame, worlds
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.release_manifest import Ablation
from twotower_core.spec import Spec
from twotower_training.batches import MASKED, NEW_WEIGHT, build, planned


def random():
    return np.random.default_rng(0)


@given(worlds())
@settings(max_examples=15)
def test_negatives_are_the_items_in_reach_and_the_true_item_is_never_masked(world):
    items, asks = world
    asks = {f"user {n}": replace(ask, max_km=None) for n, ask in enumerate(2 * asks)}
    chosen = {user: items[n % len(items)].id for n, user in enumerate(asks)}
    events = pl.DataFrame(
        [
            {"user": user, "item": chosen[user], "time": ask.time}
            | {"lat": ask.lat, "lon": ask.lon, "group": ask.group}
            for user, ask in asks.items()
        ]
    )
    table = {"path": "events.csv", "user": "u", "item": "i", "time": "t"}
    spec = Spec.parse({"name": "test", "events": table}, Path())
    market = Market(spec, Dataset.of(spec, events, items_frame(items)))
    examples = examples_of(market, market.end)

    for draw in planned(examples, range(len(examples.timeline.times) - 1), 32, random()):
        batch = build(examples, draw, market.end, random())
        ids = market.catalogue.ids.gather(batch.columns)
        users = market.log.user_ids.gather(in_market(examples, draw, market).user)
        for user, correction in zip(users, batch.correction, strict=True):
            unmasked = set(ids.filter(correction != MASKED))
            assert unmasked == allowed(items, asks[user]) & set(ids) | {chosen[user]}


def test_a_pass_holds_each_session_once_and_a_batch_is_mostly_one_city(market):
    def spread(ablation):
        examples = examples_of(market, market.end, ablation)
        draws = planned(examples, range(len(examples.timeline.times) - 1), 8, random())
        batches = [examples.block(draw.block).sessions.take(draw.rows) for draw in draws]
        for block in examples.blocks:
            rows = np.concatenate([draw.rows for draw in draws if draw.block == block])
            assert sorted(rows) == list(range(len(examples.block(block).sessions)))
        return np.median([np.ptp(batch.requests.lon) for batch in batches])

    assert spread(Ablation()) < 1 < spread(Ablation(spatial_batches=False))


def test_a_batch_keeps_to_one_shelf_and_draws_its_negatives_there():
    items = [{"id": f"{shelf}{n}", "groups": [shelf]} for shelf in "ab" for n in range(5)]
    events = [(f"user {n}", "ab"[n % 2] + "0", 0, {"group": "ab"[n % 2]}) for n in range(64)]
    market = market_of(events, items)
    examples = examples_of(market, day(1))
    for draw in planned(examples, range(1), 2, random()):
        ids = market.catalogue.ids.gather(build(examples, draw, day(1), random()).columns)
        assert (len(ids), ids.str.head(1).n_unique()) == (5, 1)


def test_kinds_weigh_targets_and_a_session_is_cut_at_the_split():
    keys = {"session": "visit", "kind": {"column": "kind", "weights": {"click": 0.25, "order": 1}}}
    events = [
        ("ann", "a", 0, {"session": "1", "kind": "click"}),
        ("ann", "b", 2, {"session": "1", "kind": "order"}),
        ("bob", "c", 0, {"session": "2", "kind": "order"}),
    ]
    examples = examples_of(market_of(events, keys=keys), day(1))
    batch = build(examples, whole_period(examples, 0), day(1), random())
    assert dict(
        zip(batch.columns[batch.target_column], batch.target_weight, strict=True)
    ) == pytest.approx({0: 0.25 * NEW_WEIGHT, 2: NEW_WEIGHT})


def test_changing_later_events_changes_no_earlier_batch(market):
    moment = int(np.median(market.log.time))
    later = pl.col("time").dt.epoch("us") >= moment
    events = market.dataset.events.with_columns(
        pl.when(later).then(pl.col(name).reverse()).otherwise(name).alias(name)
        for name in ("item", "lat", "lon", "query")
    ).filter(~later | (pl.int_range(pl.len()) % 3 > 0))
    dataset = Dataset.of(market.spec, events, market.dataset.items, market.dataset.users)

    def earlier_batches(market):
        examples = examples_of(market, moment)
        periods = range(examples.timeline.times.searchsorted(moment))
        for draw in planned(examples, periods, 64, random()):
            batch = build(examples, draw, moment, random())
            arrays = vars(batch) | vars(batch.habits) | vars(batch.contexts)
            yield {
                "popularity": examples.timeline.popularity[batch.period],
                "table": examples.start.towers.table.numpy(),
                **{name: each for name, each in arrays.items() if isinstance(each, np.ndarray)},
            }

    np.testing.assert_equal(
        *(list(earlier_batches(each)) for each in (market, Market(market.spec, dataset)))
    )
