import json
import subprocess
import sys
from datetime import datetime

import polars as pl
import pytest

from tests.twotower.conftest import EARLY

HEAVY = ("torch", "polars", "numpy", "mlflow", "feast", "ray", "airflow", "pymilvus")


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "twotower", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported.intersection(HEAVY)


def half_the_rows(shop):
    shop.export("events", shop.table("events").gather_every(2))


def too_little_data(shop):
    shop.export("events", shop.table("events").head(5))
    return "--accept-changes"


FAULTS = {
    "events.parquet": lambda shop: shop.path.with_name("events.parquet").unlink(),
    "no column `store_id`": lambda shop: shop.export(
        "events", shop.table("events").drop("store_id")
    ),
    "Did you mean `training`": lambda shop: shop.configure(trainig={}),
    "no rows": lambda shop: shop.export("events", shop.table("events").clear()),
    "Too little data": too_little_data,
    "export looks broken": half_the_rows,
    "`item.cuisine` has not gone empty": lambda shop: shop.export(
        "items", shop.table("items").with_columns(cuisine=pl.lit(None, pl.String))
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_exits_2_and_changes_nothing_live(shop, early_shop, cli, message):
    before = shop.feed()["items"]
    option = FAULTS[message](shop)
    status, output, messages = cli("run", shop.path, "--local", *filter(None, [option]))

    assert (status, output) == (2, "")
    assert message in messages
    for name in ("spec.yaml", "events.parquet"):
        shop.path.with_name(name).write_bytes(early_shop.path.with_name(name).read_bytes())
    assert shop.feed()["items"] == before


@pytest.mark.slow
def test_check_counts_what_it_keeps_and_what_it_sets_aside(shop, cli):
    events = shop.table("events")
    shop.export("events", pl.concat([events, events.head(3)]))
    status, output, _ = cli("check", shop.path, "--json")

    found = json.loads(output)
    assert status == 0
    assert (found["events"], found["items"]) == (events.height, shop.table("items").height)
    assert found["users"] == events["customer_id"].n_unique()
    assert list(found["set_aside"].values()) == [3]


@pytest.mark.slow
def test_materialize_updates_the_features_alone_and_refuses_a_broken_export(shop, cli):
    before = shop.project.status()
    status, output, _ = cli("materialize", shop.path, "--local", "--json")
    after = shop.project.status()

    assert status == 0
    assert list(json.loads(output)["seconds"]) == ["validate", "materialize", "tidy"]
    assert after.features_as_of > before.features_as_of
    assert after.aliases == before.aliases

    half_the_rows(shop)
    assert cli("materialize", shop.path)[0] == 2
    assert shop.project.status().features_as_of == after.features_as_of
    assert cli("materialize", shop.path, "--accept-changes")[0] == 0


@pytest.mark.slow
def test_materialize_needs_no_model(simulation, tmp_path, cli):
    spec = simulation.write(tmp_path)
    assert cli("materialize", spec)[0] == 0
    status = json.loads(cli("status", spec, "--json")[1])
    assert status["features_as_of"]
    assert not status["aliases"]


@pytest.mark.slow
def test_one_feed_and_a_batch_agree(shop, cli, tmp_path):
    request = shop.request
    place = ["--lat", request["lat"], "--lon", request["lon"], "--time", request["time"]]
    one = ["recommend", shop.path, "--user", request["user_id"], *place, "-k", 5]
    feed = [item["id"] for item in json.loads(cli(*one, "--json")[1])["items"]]
    assert len(feed) == 5
    assert [line.split()[1] for line in cli(*one)[1].splitlines()[1:]] == feed

    requests, out = tmp_path / "requests.csv", tmp_path / "feeds.csv"
    pl.DataFrame([request, request | {"user_id": "=1+1"}]).write_csv(requests)
    assert cli("recommend", shop.path, "--requests", requests, "--out", out, "-k", 5)[0] == 0
    feeds = pl.read_csv(out)
    assert feeds["item_id"].head(5).to_list() == feed
    assert feeds["user_id"].tail(5).to_list() == ["'=1+1"] * 5


@pytest.mark.slow
def test_evaluate_scores_the_champion_on_newer_sessions_or_else_its_twin(shop, cli):
    def since():
        return datetime.fromisoformat(
            json.loads(cli("evaluate", shop.path, "--json")[1])["evaluation"]["since"]
        )

    registry = shop.project.registry
    assert since() == registry.load("1").trained_through
    shop.export("events", shop.table("events").filter(pl.col("created_at") < EARLY))
    assert since() == registry.load_scored("1").trained_through


@pytest.mark.slow
@pytest.mark.parametrize("command", ["promote", "rollback", "refresh", "report", "evaluate"])
def test_commands_that_need_a_model_say_so(simulation, tmp_path_factory, cli, command):
    folder = tmp_path_factory.getbasetemp() / "untrained"
    status, _, messages = cli(command, simulation.write(folder))
    assert status == 2
    assert "`simulated-eats` has no" in messages


def test_init_never_overwrites_a_spec(tmp_path, cli):
    (tmp_path / "spec.yaml").write_text("mine")
    assert cli("init", "orders.csv", "--out", tmp_path / "spec.yaml")[0] == 2
    assert (tmp_path / "spec.yaml").read_text() == "mine"
