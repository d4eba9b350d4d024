"""The gate's comparisons, on outcomes made by hand."""

import numpy as np
import polars as pl

from twotower.pipeline.gate.comparison import GateComparison
from twotower_core.spec.operations import Gate

SIZES = {"Big": 2000, "Middle": 300, "Tiny": 40}
AREA = np.repeat(list(SIZES), list(SIZES.values()))


def outcomes(recall, seed, **by_area):
    chance = np.array([by_area.get(area, recall) for area in AREA])
    hits = (np.random.default_rng(seed).random(len(AREA)) < chance).astype(float)
    users = np.arange(len(AREA)) // 2
    return pl.DataFrame({"user": users, "area": AREA, "recall@10": hits, "recall@100": hits})


def against_champion(challenger, champion, rule):
    findings = GateComparison(Gate(), challenger, {"item-kNN": rule}).against_champion(champion)
    return {finding.name: finding for finding in findings}


def test_an_equal_challenger_is_rarely_refused():
    refusals = sum(
        not against_champion(outcomes(0.6, n), outcomes(0.6, 100 + n), outcomes(0.4, 0))[
            "champion"
        ].passed
        for n in range(20)
    )
    assert refusals <= 1


def test_a_worse_challenger_is_refused():
    finding = against_champion(outcomes(0.5, 1), outcomes(0.6, 2), outcomes(0.4, 3))["champion"]
    assert finding.passed is False
    assert finding.detail.startswith("recall@10 overall is 0.")


def test_a_gain_overall_does_not_hide_a_sizeable_area_that_got_worse():
    challenger = outcomes(0.7, 1, Middle=0.3)
    finding = against_champion(challenger, outcomes(0.6, 2), outcomes(0.2, 3))["champion"]
    assert finding.passed is False
    assert "in Middle" in finding.detail
    assert "overall" not in finding.detail


def test_a_tiny_area_is_not_judged_alone():
    challenger = outcomes(0.7, 1, Tiny=0)
    assert against_champion(challenger, outcomes(0.6, 2), outcomes(0.2, 3))["champion"].passed


def test_losing_to_the_rule_counts_only_where_the_champion_beats_it():
    challenger, rule = outcomes(0.5, 1), outcomes(0.6, 3)
    assert against_champion(challenger, outcomes(0.7, 2), rule)["rules"].passed is False
    assert against_champion(challenger, outcomes(0.45, 2), rule)["rules"].passed is True


def test_many_areas_do_not_blunt_the_overall_test():
    champion = outcomes(0.6, 1).with_columns(area=pl.int_range(pl.len()) % 11)
    position = pl.int_range(pl.len())
    lost, won = position < 56, position.is_between(100, 125)
    recall = pl.when(lost).then(0.0).when(won).then(1.0).otherwise("recall@10")
    champion = champion.with_columns(
        pl.when(lost).then(1.0).when(won).then(0.0).otherwise("recall@10").alias("recall@10")
    )
    champion = champion.with_columns(user=position)
    finding = against_champion(
        champion.with_columns(recall.alias("recall@10")),
        champion,
        outcomes(0, 0).with_columns(champion["area"]),
    )["champion"]
    assert finding.detail.startswith("recall@10 overall is")


def test_a_sure_loss_no_larger_than_another_seeds_is_tolerated():
    champion, rule = outcomes(0.6, 1), outcomes(0, 0)

    def losing(share):
        return champion.with_columns(pl.col("recall@10") * (1 - share))

    assert against_champion(losing(0.01), champion, rule)["champion"].passed
    assert not against_champion(losing(0.02), champion, rule)["champion"].passed


def test_a_first_model_passes_but_is_told_which_rule_beat_it():
    rules = {"reorder": outcomes(0, 2), "item-kNN": outcomes(0.6, 2)}
    finding = GateComparison(Gate(), outcomes(0.3, 1), rules).against_rules()
    assert finding.passed is None
    assert finding.detail.startswith("A rule beat this model. item-kNN: recall@10 overall is")


def test_fine_tuning_that_breaks_the_model_is_caught():
    comparison = GateComparison(Gate(), outcomes(0.6, 1), {})
    assert comparison.after_fine_tuning(outcomes(0.7, 3)).passed is True
    assert comparison.after_fine_tuning(outcomes(0.1, 3)).passed is False
