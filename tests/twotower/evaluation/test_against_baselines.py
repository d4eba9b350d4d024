import polars as pl
import pytest
from rich.console import Console

from tests.training.evaluation.markets import START
from twotower.cli.scoreboard import comparison_tables
from twotower.evaluation.against_baselines import ABLATIONS, compare
from twotower.simulator import simulate
from twotower_core.data.clock import to_datetime
from twotower_core.data.market import Market
from twotower_core.errors import InputError
from twotower_training.evaluation.results import (
    DEEPMF,
    OURS,
    PER_SHELF,
    REORDER,
    RETRAINED,
    Comparison,
)
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trained():
    """A few hundred events are enough for all of it."""
    simulation = simulate(events=400, users=30, items=80, cities=2, shelves=True, end=START)
    market = Market(simulation.spec, simulation.dataset())
    split = default_split(market)
    return market, split, fit(market, split).scored


def shown(comparison):
    console = Console(width=100)
    with console.capture() as captured:
        console.print(comparison_tables(comparison))
    return captured.get()


def test_baselines_and_ablations_are_trained_and_shown(trained):
    comparison = compare(*trained, baselines=True, ablate=True)
    evaluation, costs = comparison.evaluation, comparison.costs

    assert list(costs) == [RETRAINED, *ABLATIONS, DEEPMF]
    assert (costs[RETRAINED].models, costs[DEEPMF].models) == (1, 2)
    assert costs["without the shared table"].parameters > costs[RETRAINED].parameters
    assert comparison.leads[RETRAINED]["ndcg@10"].mean == pytest.approx(0, abs=1e-6)
    lead = evaluation.mean(OURS, "recall@10") - evaluation.mean(REORDER, "recall@10")
    assert comparison.leads[REORDER]["recall@10"].mean == pytest.approx(lead)
    assert Comparison.model_validate_json(comparison.model_dump_json()) == comparison
    text = shown(comparison)
    assert all(name in text for name in (*costs, PER_SHELF, *evaluation.slices))
    assert f"{costs[DEEPMF].parameters:,}" in text


def test_a_current_feed_is_judged_on_the_sessions_it_covers(trained, tmp_path):
    market, split, _ = trained
    later = market.dataset.events.filter(pl.col("time") >= to_datetime(split))
    half = later.filter(pl.col("user") <= later["user"].sort()[later.height // 2])
    half.select(user_id="user", item_id="item").write_csv(tmp_path / "oracle.csv")

    comparison = compare(*trained, recommendations=tmp_path / "oracle.csv")

    feed = comparison.current_feed
    assert 0 < feed.sessions < comparison.evaluation.overall.sessions
    assert feed.theirs["recall@100"].mean == 1
    lead = feed.ours["ndcg@10"].mean - feed.theirs["ndcg@10"].mean
    assert feed.lead["ndcg@10"].mean == pytest.approx(lead)
    assert f"on the {feed.sessions} of" in shown(comparison)


def test_a_feed_for_other_users_is_bad_input(trained, tmp_path):
    (tmp_path / "feed.csv").write_text(f"user_id,item_id\nnobody,{trained[0].catalogue.ids[0]}")
    with pytest.raises(InputError, match="has no feed for any"):
        compare(*trained, recommendations=tmp_path / "feed.csv")
