"""A month in the life of a home: retrains, refusals, promotions, rollbacks and refreshes."""

from datetime import timedelta

import polars as pl
import pytest

from tests.twotower.conftest import EARLY
from twotower import InputError, RefusedError
from twotower_features.materialization.materialize import materialized_through
from twotower_serving.index.milvus.client import Milvus

pytestmark = pytest.mark.slow


def ids(feed):
    return [item["id"] for item in feed["items"]]


@pytest.mark.usefixtures("one_milvus")
def test_a_challenger_is_compared_only_on_sessions_that_are_new_to_the_champion(shop):
    shop.configure(training={"warm_start": True}, evaluation={"holdout": 0.4})
    project = shop.project
    record = shop.run()

    assert record.compared
    assert record.split == project.registry.load("1").trained_through
    assert project.registry.load_scored("2").trained_through == record.split
    assert project.registry.load("2").trained_through > record.data.last_event
    assert {"challenger", "champion", "reorder"} <= set(record.evaluation.methods)
    assert all(finding.passed for finding in record.verdict.findings)
    assert project.registry.aliases() == {"champion": "2", "challenger": "2"}
    assert shop.feed()["release"] == "2"

    again = shop.run()  # No session is new to version 2, so its twin stands in.
    assert again.compared
    assert again.split == record.split
    assert again.evaluation.mean("champion", "recall@10") == record.evaluation.mean(
        "challenger", "recall@10"
    )


def test_a_refusal_keeps_the_champion_and_explains_itself(shop, cli, monkeypatch):
    from twotower_training import loop

    def train_then_forget(examples, out, progress, train=loop.train):
        train(examples, out, progress=progress)
        scored = loop.TrainedModel.load(out).scored
        for weights in scored.towers.parameters():
            weights.data.neg_()
        (out / "scored").rename(out / "sound")
        scored.save(out / "scored")

    monkeypatch.setattr(loop, "train", train_then_forget)
    before = shop.feed()["items"]
    status, _, messages = cli("run", shop.path, "--local")

    registry = shop.project.registry
    assert status == 3
    assert "Version 2 was refused. Version 1 stays live." in messages
    assert "champion: recall@10 overall is" in messages
    assert registry.aliases() == {"champion": "1", "challenger": "2"}
    assert registry.version("2").tags["gate"] == "refuse"
    assert "was refused" in shop.project.report().read_text()
    assert shop.feed()["items"] == before


@pytest.mark.usefixtures("one_milvus")
def test_approval_rollback_and_the_hold(shop, cli):
    project = shop.project
    with pytest.raises(InputError, match="no earlier champion"):
        project.rollback()

    closing, model = ids(shop.feed())[:2]
    items = shop.table("items")
    newcomer = items.filter(store_id=model).with_columns(store_id=pl.lit("new"))
    open_now = pl.col("is_active") & (pl.col("store_id") != closing)
    shop.export("items", pl.concat([items.with_columns(is_active=open_now), newcomer]))
    shop.configure(gate={"approval": "manual"})
    assert shop.run().verdict.outcome == "await approval"
    assert shop.feed()["release"] == "1"

    project.registry.point("champion", "2")  # As MLflow's UI does, with no server to notice.
    assert cli("rollback", shop.path)[0] == 0
    feed = shop.feed()
    assert feed["release"] == "1"
    assert "new" in ids(feed)
    assert closing not in ids(feed)

    shop.configure(gate={})
    assert shop.run().verdict.outcome == "held"
    assert "held by a rollback" in cli("status", shop.path)[1]
    assert shop.feed()["release"] == "1"

    assert cli("promote", shop.path)[:2] == (0, "Version 3 is the champion.\n")
    status = project.status()
    assert not status.held
    assert [(move.version, move.by) for move in status.promotions] == [
        ("1", "gate"),
        ("2", "mlflow"),
        ("1", "rollback"),
        ("3", "promote"),
    ]

    project.refresh()
    with Milvus.connect(project.settings) as milvus:
        kept = {name.split("_")[2] for name in milvus.client.list_collections()}
    assert kept == {"v1", "v3"}
    assert not list(project.settings.home.glob("runs/*/*/work"))
    assert project.promote("2") == "2"  # Its index is built again.
    assert shop.feed()["release"] == "2"


def test_a_refresh_moves_an_item_without_training(shop, cli):
    gone = ids(shop.feed())[0]
    moved = pl.when(store_id=gone).then(pl.col("lat") + 1).otherwise("lat")
    shop.export("items", shop.table("items").with_columns(lat=moved))

    assert cli("refresh", shop.path)[0] == 0
    feed = shop.feed()
    assert feed["release"] == "1"
    assert gone not in ids(feed)


def test_a_backfill_sees_only_its_date_and_replaces_nothing(shop):
    project, cutoff = shop.project, EARLY - timedelta(days=10)
    before = shop.feed()["items"], materialized_through(project.spec, project.settings)
    record = shop.run(cutoff=cutoff)

    assert record.data.last_event < project.registry.load("2").trained_through <= cutoff
    assert record.verdict.outcome == "backfill"
    assert project.registry.aliases() == {"champion": "1", "challenger": "1"}
    assert (shop.feed()["items"], materialized_through(project.spec, project.settings)) == before


def test_a_copied_home_keeps_its_artifacts_to_itself(shop):
    project = shop.project
    run = project.registry._client.get_run(project.registry.version("1").run_id)
    assert run.info.artifact_uri.startswith(project.settings.home.as_uri())
    assert project.report().read_text().startswith("<!")


@pytest.mark.usefixtures("one_milvus")
def test_a_worse_setting_is_refused_even_with_no_new_session(shop):
    shop.run()
    shop.configure(model={"history": 1, "dimensions": 2})
    with pytest.raises(RefusedError, match="champion: recall@10 overall"):
        shop.run()


def test_with_too_few_sessions_to_compare_on_a_model_waits_for_a_person(shop):
    shop.configure(gate={"min_sessions": 5000})
    verdict = shop.run().verdict
    assert verdict.outcome == "await approval"
    assert "`gate.min_sessions` is 5,000" in verdict.findings[0].detail
    assert shop.feed()["release"] == "1"


def test_a_model_trained_through_an_earlier_date_waits_for_a_person(shop):
    shop.export(
        "events", shop.table("events").filter(pl.col("created_at") < EARLY - timedelta(days=1))
    )
    verdict = shop.run(accept_changes=True).verdict
    assert verdict.outcome == "await approval"
    assert "version 1 has learned from events up to" in verdict.findings[0].detail
    assert shop.feed()["release"] == "1"


def test_a_cutoff_in_the_future_is_refused(shop):
    with pytest.raises(InputError, match="should be in the past"):
        shop.run(cutoff=EARLY.replace(year=2099))


def test_a_rollback_during_a_run_is_not_overridden(shop):
    def watcher(name, step):
        if name == "promote":
            project.promote("2")
            project.rollback()
        step(lambda *_: None)

    project = shop.project
    with pytest.raises(RefusedError, match="during this run"):
        project.run(local=True, watcher=watcher)
    assert shop.feed()["release"] == "1"


def test_an_erased_user_stays_erased(shop, cli):
    assert not shop.feed()["cold"]
    assert cli("erase", shop.path, "--user", shop.request["user_id"])[0] == 0
    assert shop.feed()["cold"]

    project, events = shop.project, shop.table("events")
    shop.export("events", pl.concat([events, events]))
    project.refresh()
    assert shop.feed()["cold"]
    (set_aside,) = project.settings.home.rglob("set-aside.csv")
    assert 0 < pl.read_csv(set_aside).height < events.height
    assert shop.request["user_id"] not in set_aside.read_text()
    stored = [pl.read_parquet(file) for file in project.settings.home.rglob("*.parquet")]
    columns = [frame[name] for frame in stored for name in frame.select(pl.col(pl.String)).columns]
    assert any("user_id" in frame for frame in stored)
    assert not any(shop.request["user_id"] in column for column in columns)
