import json

import pytest
from mlflow import MlflowClient

from tests.processes import edit_spec
from twotower import Project
from twotower.simulator import simulate
from twotower_serving.registry.versions import tracking_uri
from twotower_training import loop
from twotower_training.trainer import DivergedError

pytestmark = pytest.mark.slow


@pytest.fixture
def spec(tmp_path):
    """A market that trains in a second."""
    path = simulate(events=600, users=40, items=60, cities=1).write(tmp_path)
    return edit_spec(path, training={"passes": 1}, gate={"min_sessions": 10})


def files(project):
    """All that the home has, but for MLflow, locks and logs."""
    home = project.settings.home
    found = (path for path in home.rglob("*") if path.is_file() and path.suffix != ".lock")
    ignored = {"mlflow", "logs", "releases"}
    return {
        path: path.read_bytes()
        for path in found
        if path.relative_to(home).parts[0] not in ignored and "online.db" not in path.name
    }


def test_settings_are_scored_on_ray_beside_the_champions_and_nothing_live_changes(spec, cli):
    project = Project(spec)
    released = project.run(local=True).record.evaluation
    before = files(project), project.registry.aliases()
    edit_spec(spec, training={"passes": 1, "seed": 7})

    status, output, _ = cli("try", spec, "--set", "training.seed=0,8", "--json")
    found = json.loads(output)
    champion, edited, same, other = found["trials"]
    assert status == 0
    assert [each["name"] for each in found["trials"]] == [
        "version 1's settings",
        "the spec",
        "seed=0",
        "seed=8",
    ]
    assert [each["settings"]["seed"] for each in found["trials"]] == [0, 7, 0, 8]
    assert found["sessions"] == released.overall.sessions
    assert champion["metrics"]["ndcg@10"]["mean"] == pytest.approx(
        released.mean("challenger", "ndcg@10")
    )
    assert same["lead"]["ndcg@10"] == {"mean": 0, "low": 0, "high": 0}
    for each in (edited, other):
        lead, means = each["lead"]["ndcg@10"], [t["metrics"]["ndcg@10"] for t in (each, champion)]
        assert lead["low"] < lead["mean"] < lead["high"]
        assert lead["mean"] == pytest.approx(means[0]["mean"] - means[1]["mean"])
    assert (
        "INFO worker.py"
        in (project.settings.home / "logs")
        .joinpath(f"ray-{project.spec.name}-trials.log")
        .read_text()
    )

    assert (files(project), project.registry.aliases()) == before
    mlflow = MlflowClient(tracking_uri(project.settings))
    assert len(mlflow.search_model_versions()) == 1
    runs = mlflow.search_runs([mlflow.get_experiment_by_name(found["experiment"]).experiment_id])
    assert len({(*sorted(run.data.metrics), run.data.tags["comparison"]) for run in runs}) == 1
    logged = {run.info.run_id: run for run in runs}[other["mlflow_run"]]
    assert (logged.info.run_name, logged.data.params["seed"]) == ("seed=8", "8")
    assert logged.data.metrics["lead/ndcg_at_10/low"] == other["lead"]["ndcg@10"]["low"]


def test_a_feature_is_tried_by_editing_the_spec(spec):
    released = Project(spec).run(local=True).record.evaluation
    items = Project(spec).spec.items.model_dump(exclude_defaults=True)
    edit_spec(spec, items=items | {"features": {}})
    champion, edited = Project(spec).try_settings(local=True).trials
    assert champion.metrics["ndcg@10"].mean == pytest.approx(released.mean("challenger", "ndcg@10"))
    assert edited.lead["ndcg@10"].mean != 0


def test_with_no_champion_the_spec_is_the_baseline_and_a_failure_spoils_no_other(
    spec, cli, monkeypatch
):
    def train(examples, out, train=loop.train, **options):
        if '"seed":1' in (examples / "training.json").read_text():
            raise DivergedError("Training diverged.")
        train(examples, out, **options)

    monkeypatch.setattr(loop, "train", train)
    status, output, _ = cli("try", spec, "--set", "training.seed=1,2", "--local")
    assert status == 0
    assert "Lead over the spec" in output
    assert "seed=1: Training diverged." in output
    assert output.count("seed=2") == 2
    assert Project(spec).registry.aliases() == {}


def test_a_mistake_is_refused_before_the_tables_are_read(spec, cli):
    spec.with_name("events.parquet").unlink()
    status, _, messages = cli("try", spec, "--set", "training.passes=0")
    assert (status, "`training.passes`" in messages) == (2, True)
