"""A market in many shards gives what it gives in one."""

import json
import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from benchmarks.in_memory import stored
from tests.features.store.exports import in_small_pieces, through_pickle
from tests.training.prepared import examples_of
from twotower import InputError, Project
from twotower_core.model.popularity import Popularity
from twotower_core.settings import Settings
from twotower_features.views import repo_folder
from twotower_training import distributed
from twotower_training.evaluation.scoring import evaluate
from twotower_training.evaluation.splitting import default_split, held_out_users
from twotower_training.examples import dataset

pytestmark = pytest.mark.slow


@pytest.fixture
def sharded(market, tmp_path, monkeypatch):
    def build(sample=10_000, **training):
        in_small_pieces(monkeypatch, shard=1500, sample=sample)
        spec = market.spec.model_copy(
            update={"training": market.spec.training.model_copy(update=training)}
        )
        found = stored(replace(market, spec=spec), Settings(home=tmp_path))
        assert len(found.shards) > 3
        return replace(found, executor=through_pickle)

    return build


def test_popularity_adds_up(market, sharded):
    times = np.quantile(market.log.time, [0, 0.3, 0.3, 1]).astype(int).tolist()
    for ours, whole in zip(
        *(Popularity.over_time(each, times) for each in (sharded(), market)), strict=True
    ):
        np.testing.assert_allclose(ours.columns, whole.columns, atol=1e-5)


def test_a_small_sample_is_widened_to_score_the_same_sessions(market, sharded, trained_model):
    split, releases = default_split(market), {"model": trained_model.scored}
    many = sharded(sample=1000)
    assert len(many.sample.log.time) < 2000
    ours, whole = (
        evaluate(held_out_users(each, split), split, releases) for each in (many, market)
    )
    for method in ("model", "popular nearby", "reorder"):
        assert ours.summary.mean(method, "recall@10") == pytest.approx(
            whole.summary.mean(method, "recall@10")
        )
    assert ours.summary.slices["repeat"].sessions == whole.summary.slices["repeat"].sessions


def learned(examples):
    """Each session's period and time, with its context and the history that it is given."""
    rows = []
    for plan in examples.blocks:
        block = examples.block(plan)
        history, context = (
            block.sessions.history(block.log, 1500),
            block.contexts.take(block.context),
        )
        for at, time in enumerate(block.sessions.requests.time):
            items = history.item[history.offsets[at] : history.offsets[at + 1]]
            tokens = context.tokens[context.offsets[at] : context.offsets[at + 1]]
            rows.append((plan.period, int(time), items.tolist(), tokens.tolist()))
    return rows


def test_workers_share_out_the_same_examples_in_order_of_time(market, sharded, monkeypatch):
    monkeypatch.setattr("twotower_core.data.user_limits.LEAST_CAP", 10**6)  # It is set by shard.
    split = default_split(market)
    whole, many = learned(examples_of(market, split)), sharded(workers=2)
    monkeypatch.setattr(dataset, "BLOCK_SESSIONS", 60)
    monkeypatch.setattr(distributed, "count", lambda: 2)
    shares = []
    for rank in (0, 1):
        monkeypatch.setattr(distributed, "rank", lambda rank=rank: rank)
        examples = examples_of(many, split)
        assert {part.worker for block in examples.blocks for part in block.parts} == {rank}
        assert len(examples.blocks) > 2 * len(examples.timeline.times)
        shares.append(learned(examples))
        assert [row[0] for row in shares[-1]] == sorted(row[0] for row in shares[-1])
    assert sorted(shares[0] + shares[1]) == sorted(whole)


def test_published_vectors_and_expectations_go_shard_by_shard(own_home, monkeypatch):
    project = Project(own_home.path)
    export = repo_folder(project.spec, project.settings) / "embeddings/users.parquet"
    whole, summary = pl.read_parquet(export), project.check()
    in_small_pieces(monkeypatch, shard=1500, sample=1500, chunk=1000)
    shutil.rmtree(project.settings.home / "events")
    run = project.refresh()
    assert len(run.market.shards) > 3
    assert (run.record.data.events, run.record.data.users) == (summary.events, summary.users)
    ours = pl.read_parquet(export)
    assert ours["user_id"].to_list() == whole["user_id"].to_list()
    np.testing.assert_allclose(ours["vector"], whole["vector"], atol=1e-4)

    def expect(kind, **arguments):
        file = project.settings.state(project.spec).path / "gx/expectations/events.json"
        file.write_text(
            json.dumps({"name": "events", "expectations": [{"type": kind, "kwargs": arguments}]})
        )
        return project.materialize()

    expect("expect_table_row_count_to_equal", value=summary.events)
    orders = (run.market.gather(1).dataset.events["kind"] == "order").mean()
    expect(
        "expect_column_values_to_be_in_set",
        column="kind",
        value_set=["order"],
        mostly=orders - 0.001,
    )
    with pytest.raises(InputError, match=f"of {summary.events:,} rows differ"):
        expect(
            "expect_column_values_to_be_in_set",
            column="kind",
            value_set=["order"],
            mostly=orders + 0.001,
        )
