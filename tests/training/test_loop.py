import shutil

import numpy as np
import polars as pl
import pytest
import torch

from tests.services import ROOT
from tests.training.evaluation.markets import day, market_of
from tests.training.searches import DISHES, ITEMS, searches, top_dishes
from twotower_core.data.clock import to_micros
from twotower_core.data.dataset import Dataset
from twotower_core.data.market import Market
from twotower_core.model.popularity import Popularity
from twotower_core.model.towers import Towers
from twotower_core.model.vocabulary import ITEM_ID
from twotower_core.release_manifest import Ablation
from twotower_core.spec.learning import Model
from twotower_training import loop
from twotower_training.examples.dataset import Examples
from twotower_training.examples.preparation import prepare
from twotower_training.loop import TrainedModel, fit, train


@pytest.fixture(autouse=True)
def two_passes(monkeypatch):
    monkeypatch.setattr(loop, "MOST_PASSES", 2)


def assert_same(one, other):
    torch.testing.assert_close(one.towers.state_dict(), other.towers.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("similarity", ["dot", "cosine", "euclidean", "hadamard"])
def test_every_similarity_learns_what_a_search_means(similarity):
    market = searches(model={"similarity": similarity})
    assert top_dishes(fit(market, day(3)).final, market, query=pl.Series(DISHES)) == DISHES


@pytest.mark.parametrize(
    ("similarity", "expected"),
    [
        ("dot", [3, 8]),
        ("cosine", [3 / 5, 8 / 5]),  # The item tower has normalized its side.
        ("hadamard", [6, 4]),
        ("euclidean", [(25 - 20) / 2, (25 - 13) / 2]),  # Half of |query|² - distance².
    ],
)
def test_every_similarity_is_an_inner_product(similarity, expected):
    towers = Towers(Model(dimensions=2, similarity=similarity), Ablation(), 0, 0)
    towers.hadamard.data = torch.tensor([2, 0.5])
    items = towers.finished(torch.tensor([[1.0, 0], [0, 2]]), torch.empty(2, 0))
    assert (towers.compared(torch.tensor([[3.0, 4]])) @ items.T).tolist() == [
        pytest.approx(expected)
    ]


def test_the_scored_model_ignores_what_came_after_the_split_and_the_final_one_learns_it():
    market = searches()
    later = pl.col("time").dt.epoch("us") >= day(3)
    events = market.dataset.events.with_columns(
        item=pl.when(later).then(pl.lit("curry")).otherwise("item")
    )
    changed = Market(market.spec, Dataset.of(market.spec, events, market.dataset.items))
    first, second = fit(market, day(3)), fit(changed, day(3))
    assert_same(first.scored, second.scored)
    assert not torch.equal(first.final.towers.table, second.final.towers.table)
    assert to_micros(first.scored.trained_through) == day(3)
    assert to_micros(first.final.trained_through) == market.end


def test_training_stops_by_itself_when_there_is_nothing_to_learn(monkeypatch):
    monkeypatch.setattr(loop, "MOST_PASSES", 50)
    items = np.random.default_rng(0).integers(30, size=120)
    market = market_of(
        [(f"user {n % 20}", f"item {item}", n // 30) for n, item in enumerate(items)]
    )
    assert len(fit(market, day(3)).record.curve) < 20


def test_a_long_log_is_learned_from_its_newest_sessions():
    assert fit(searches(), day(3)).record.examples == 2 * 48 + 24 + 24
    assert fit(searches(training={"sessions": 50}), day(3)).record.examples == 2 * 24 + 24 + 24


def test_resuming_from_any_checkpoint_gives_the_unbroken_result(tmp_path):
    prepare(searches(), day(3), tmp_path / "examples")
    kept = []

    def keep(checkpoint):
        kept.append(shutil.copytree(checkpoint, tmp_path / f"checkpoint {len(kept)}"))

    train(tmp_path / "examples", tmp_path / "out", on_checkpoint=keep)
    unbroken = TrainedModel.load(tmp_path / "out")
    assert len(kept) == 4
    for checkpoint in kept:
        train(tmp_path / "examples", tmp_path / "out", resume_from=checkpoint)
        resumed = TrainedModel.load(tmp_path / "out")
        assert_same(resumed.final, unbroken.final)
        assert resumed.record.curve == unbroken.record.curve


def test_a_warm_start_keeps_what_it_knew_in_a_grown_catalogue(tmp_path):
    champion = fit(searches(), day(3)).scored
    grown = searches(items=[{"id": "bagel", "item.menu": "a bagel"}, *ITEMS])
    prepare(grown, day(3), tmp_path / "examples", warm_start=champion)
    start = Examples.load(tmp_path / "examples").start
    assert start.vocabulary.known[ITEM_ID][0] == "bagel"
    assert torch.equal(start.towers.table[1:5], champion.towers.table[:4])
    assert top_dishes(start, grown, query=pl.Series(DISHES)) == DISHES
    assert (
        fit(grown, day(3), warm_start=champion).record.examples < fit(grown, day(3)).record.examples
    )


def test_the_documented_encoder_trains_and_places_a_new_item(tmp_path, monkeypatch):
    page = (ROOT / "docs/method.md").read_text(encoding="utf-8")
    (tmp_path / "my_encoders.py").write_text(page.split("```python")[1].split("```")[0])
    monkeypatch.syspath_prepend(tmp_path)
    codes = {"pizza": "10115", "sushi": "20095", "tacos": "50667", "curry": "80331"}
    items = [{"id": dish, "item.menu": code} for dish, code in codes.items()]
    market = searches(items=items, model={"encoders": {"item.menu": "my_encoders:postcode"}})
    release = fit(market, day(3)).final

    grown = searches(items=[*items, {"id": "wraps", "item.menu": "50999"}])
    vectors = release.exported(
        release.embed_items(grown.catalogue, Popularity.of(grown, 0)).vectors
    )
    assert grown.catalogue.ids[int((vectors[:-1] @ vectors[-1]).argmax())] == "tacos"


def test_without_history_a_table_of_users_learns_their_tastes():
    market = market_of([(f"user {n % 4}", DISHES[n % 4], n / 12) for n in range(48)])
    release = fit(market, day(3), ablation=Ablation(history=False)).final
    assert top_dishes(release, market, user=market.log.user_ids) == DISHES


def test_without_sharing_each_tower_has_its_own_table():
    shared, apart = (
        fit(searches(), day(3), ablation=Ablation(shared_table=on)).final for on in (True, False)
    )
    assert apart.towers.table.numel() == 2 * shared.towers.table.numel()
    assert top_dishes(apart, searches(), query=pl.Series(DISHES)) == DISHES
