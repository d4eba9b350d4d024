"""The spec's `training` keys: each has its effect, and a bad value is refused."""

import numpy as np
import pytest
import torch

from tests.training.evaluation.markets import day
from tests.training.prepared import examples_of, whole_period
from tests.training.searches import searches
from twotower_core.errors import InputError
from twotower_training.batches import build
from twotower_training.loop import fit
from twotower_training.trainer import Trainer


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("learning_rate", 0, "greater than 0"),
        ("learning_rate", 4, "less than or equal to 1"),
        ("embedding_learning_rate", float("nan"), "finite"),
        ("passes", 0, "greater than or equal to 1"),
        ("passes", 1.5, "integer"),
        ("negatives", 0, "greater than or equal to 1"),
        ("batch_size", 8193, "less than or equal to 8192"),
    ],
)
def test_a_bad_value_is_refused_by_its_key(key, value, complaint):
    with pytest.raises(InputError, match=rf"training\.{key}.*{complaint}"):
        searches(training={key: value})


def test_no_setting_is_part_of_the_signature():
    changed = {"learning_rate": 0.1, "embedding_learning_rate": 1, "passes": 3}
    changed |= {"negatives": 5, "batch_size": 7}
    assert searches(training=changed).spec.signature == searches().spec.signature


def first_step(**training):
    """How far one step moves the networks and the table."""
    trainer = Trainer(examples_of(searches(training=training), day(3)))
    before = trainer.state()
    trainer.train(trainer.plan(range(1))[:1], np.ones(1), day(3))
    return [float(torch.dist(trainer.state()[name], before[name])) for name in ("weights", "table")]


def test_each_learning_rate_scales_its_own_weights():
    networks, table = first_step()
    assert first_step(learning_rate=0.008) == pytest.approx([2 * networks, table], rel=1e-3)
    assert first_step(embedding_learning_rate=0.14) == pytest.approx([networks, 2 * table], 1e-3)


def test_a_batch_has_at_most_so_many_sessions():
    trainer = Trainer(examples_of(searches(training={"batch_size": 7}), day(3)))
    assert [len(plan.rows) for plan in trainer.plan(range(1))] == [6] * 4


@pytest.mark.parametrize("negatives", [10, 100])
def test_a_batch_draws_so_many_negatives(negatives):
    items = [{"id": f"dish {n}", "item.menu": "food"} for n in range(2000)]
    examples = examples_of(searches(items=items, training={"negatives": negatives}), day(3))
    batch = build(examples, whole_period(examples, 0), day(3), np.random.default_rng(0))
    assert negatives <= len(batch.columns) <= negatives + len(batch.target_column)


def test_so_many_passes_are_made_whatever_they_gain_and_the_best_is_kept(monkeypatch):
    def scored(*losses):
        after_each_leg = iter(np.repeat(losses, 2))
        monkeypatch.setattr(Trainer, "validate", lambda *_: next(after_each_leg))
        monkeypatch.setattr("twotower_training.loop._catch_up", lambda t, _, end: t.release(end))
        model = fit(searches(training={"passes": len(losses)}), day(3))
        assert model.record.examples == len(losses) * 48
        return model.scored.towers.table

    assert torch.equal(scored(5, 6, 4, 7, 4.5), scored(5, 6, 4))
    assert not torch.equal(scored(5, 6, 4), scored(5))
