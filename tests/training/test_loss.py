"""The loss against figures that a reader can work out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.training.evaluation.markets import day, market_of
from tests.training.prepared import examples_of, in_market, whole_period
from twotower_core.model.popularity import Popularity
from twotower_core.model.score import score
from twotower_core.reach import reach
from twotower_core.release_manifest import Ablation
from twotower_training import batches
from twotower_training.logq import Sampler
from twotower_training.loss import forward, softmax_loss

# One pool, in which `a` has 3/4 of the events and `b` 1/4. The batch has a session with each.
MARKET = market_of([("ann", "a", 0), ("bob", "a", 0), ("cat", "a", 0), ("dan", "b", 0)])
SCORES = torch.tensor([[2.0, 1.0], [0.5, 0.0]])


def loss_of(ablation, monkeypatch):
    monkeypatch.setattr(Sampler, "chance", lambda _, rows: np.zeros(len(rows)))
    examples = examples_of(MARKET, day(1), ablation)
    plan = whole_period(examples, 0)
    block = examples.block(plan.block)
    by_item = block.log.item[block.sessions.events].argsort()
    batch = batches.build(
        examples, replace(plan, picks=by_item[[0, 3]]), day(1), np.random.default_rng(0)
    )
    return float(softmax_loss(SCORES, batch)) / batches.NEW_WEIGHT


def test_each_negative_is_its_score_minus_log_q(monkeypatch):
    q_a, q_b = 1 - (1 - 3 / 4) ** 2, 1 - (1 - 1 / 4) ** 2
    ann = math.log(math.exp(2.0) + math.exp(1.0 - math.log(q_b))) - 2.0
    dan = math.log(math.exp(0.5 - math.log(q_a)) + math.exp(0.0)) - 0.0
    assert loss_of(Ablation(), monkeypatch) == pytest.approx(ann + dan)


def test_without_log_q_it_is_a_plain_softmax(monkeypatch):
    plain = math.log(1 + math.exp(-1.0)) + math.log(1 + math.exp(0.5))
    assert loss_of(Ablation(logq=False), monkeypatch) == pytest.approx(plain)


@given(st.lists(st.floats(1, 30), min_size=8, max_size=8), st.integers(1, 12))
def test_items_are_sampled_as_often_as_log_q_assumes(weights, draws):
    sampler = Sampler(np.cumsum([0, *weights]), np.array([1, 5]), np.array([3, 7]), draws)
    random = np.random.default_rng(0)
    drawn = np.concatenate([np.unique(sampler.draw(random)) for _ in range(200)])
    assert set(drawn) <= {1, 2, 5, 6}
    assert np.bincount(drawn, minlength=8) / 200 == pytest.approx(
        sampler.chance(np.arange(8)), abs=0.1
    )


def test_training_scores_as_serving_does(market, release):
    examples, period = examples_of(market, market.end, warm_start=release), 9
    draw = whole_period(examples, period)
    batch = batches.build(examples, draw, market.end, np.random.default_rng(0), dropout=None)
    trained = forward(examples.start.towers, examples, batch).scores.detach().numpy()

    model, sessions = examples.start, in_market(examples, draw, market)
    popularity = Popularity.of(market, examples.timeline.times[period])
    items = model.embed_items(market.catalogue, popularity)
    history = sessions.history(market.log, model.signature.model.history)
    queries = model.embed_queries(market.catalogue, items, sessions.requests, history)
    near = reach(market.catalogue, sessions.requests, batch.columns)
    served = score(
        queries, queries.vectors @ items.vectors[batch.columns].T, near.km, batch.columns
    )
    # Training leaves out a constant of each session, to which a softmax is blind.
    apart = np.ma.array(trained - served, mask=~near.mask)
    assert apart.ptp(axis=1).max() < 1e-3
