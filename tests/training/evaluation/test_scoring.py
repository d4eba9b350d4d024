from dataclasses import replace
from math import log2

import numpy as np
import polars as pl
import pytest

from tests.training.evaluation.markets import day, market_of
from twotower_core.data.clock import to_datetime
from twotower_core.errors import TwotowerError
from twotower_core.ragged import offsets_of
from twotower_core.ranking import Feeds
from twotower_training.evaluation.results import (
    ITEM_KNN,
    POPULAR,
    REORDER,
    Evaluation,
    similarity_alone,
)
from twotower_training.evaluation.scoring import evaluate, outcomes_of, score_methods
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit


def alphabetical(market):
    """Offers everyone the whole catalogue by id, at 1 km, 2 km and so on."""
    rows = np.argsort(market.catalogue.ids.to_numpy())

    def recommend(sessions):
        count, km = len(sessions), np.arange(1.0, len(rows) + 1)
        offsets = offsets_of(np.full(count, len(rows)))
        return {
            "abc": Feeds(offsets, np.tile(rows, count), np.tile(-km, count), np.tile(km, count))
        }

    return recommend


@pytest.fixture(scope="module")
def worked():
    events = [
        ("ann", "00", 0),
        ("ann", "12", 0),
        ("ann", "00", 1, {"value": 30.0}),  # A repeat, in first place.
        ("ann", "02", 1, {"value": 10.0}),  # A cold item, in third.
        ("ann", "12", 1, {"value": 40.0}),  # A repeat, in thirteenth.
        ("bob", "12", 2, {"value": 20.0}),  # A cold user.
        ("bob", "01", 2, {"kind": "seen"}),  # Not a choice.
    ]
    kinds = {"column": "action", "weights": {"order": 1, "seen": 0}}
    market = market_of(events, [{"id": f"{n:02}"} for n in range(20)], keys={"kind": kinds})
    return score_methods(market, day(1), [alphabetical(market)])


def test_recall_and_ndcg_equal_hand_computed_ones(worked):
    ann, bob = worked.outcomes["abc"].sort("user").to_dicts()
    ideal = 1 + 1 / log2(3) + 1 / log2(4)
    assert (ann["recall@10"], ann["recall@100"]) == pytest.approx((2 / 3, 1))
    assert ann["ndcg@10"] == pytest.approx((1 + 1 / log2(4)) / ideal)
    assert ann["ndcg@100"] == pytest.approx((1 + 1 / log2(4) + 1 / log2(14)) / ideal)
    assert (bob["recall@10"], bob["ndcg@500"]) == pytest.approx((0, 1 / log2(14)))
    assert worked.summary.mean("abc", "recall@10") == pytest.approx(1 / 3)
    curve = worked.summary.curves["abc"]
    assert [curve[k] for k in (1, 2, 3, 20)] == pytest.approx([1 / 6, 1 / 6, 1 / 3, 1])


def test_slices_count_only_their_own_answers(worked):
    found = {
        name: (part.sessions, part.metrics["abc"]["recall@10"].mean)
        for name, part in worked.summary.slices.items()
    }
    assert found == {"repeat": (1, 0.5), "new": (2, 0.5), "cold user": (1, 0), "cold item": (1, 1)}


def test_business_metrics_describe_the_first_ten(worked):
    business = worked.summary.business["abc"]
    assert (business.value_captured, business.coverage, business.mean_km) == (0.4, 0.5, 5.5)


def test_each_area_is_scored_on_its_own_sessions():
    towns = {"a": {"lat": 40.71, "lon": -74.0}, "z": {"lat": -33.87, "lon": 151.21}}
    items = [{"id": f"{town}{n}"} | place for town, place in towns.items() for n in range(10)]
    events = [("u", f"{town}0", days, towns[town]) for days, town in enumerate("azazz")]
    market = market_of(events, items)
    areas = score_methods(market, day(0), [alphabetical(market)]).summary.areas
    assert [
        (name, a.sessions, a.metrics["abc"]["recall@10"].mean) for name, a in areas.items()
    ] == [
        ("33.9S 151.2E Australia/Sydney", 3, 0),
        ("40.7N 74.0W America/New_York", 2, 1),
    ]


@pytest.mark.slow
def test_a_release_is_scored_beside_the_rules_and_only_on_what_it_has_not_seen(market):
    split = default_split(market)
    trained = fit(market, split)
    scored = evaluate(market, split, {"ours": trained.scored})
    summary = scored.summary
    assert summary.methods == ["ours", similarity_alone("ours"), POPULAR, REORDER, ITEM_KNN]
    assert summary.mean("ours", "recall@10") > summary.mean(POPULAR, "recall@10")
    assert Evaluation.model_validate_json(summary.model_dump_json()) == summary
    assert outcomes_of(market, split, trained.scored).equals(scored.outcomes["ours"])
    with pytest.raises(TwotowerError, match="cannot be scored"):
        evaluate(market, split, {"ours": trained.final})

    halfway = to_datetime((split + market.end) // 2)
    shorter = replace(
        market,
        dataset=replace(
            market.dataset, events=market.dataset.events.filter(pl.col("time") < halfway)
        ),
    )
    early = evaluate(shorter, split, {"ours": trained.scored}).outcomes["ours"]
    both = early.join(scored.outcomes["ours"], on=["user", "time"])
    assert both.height > 0.9 * early.height  # The rest are one window's share of a keen user.
    assert both["recall@10"].equals(both["recall@10_right"])
