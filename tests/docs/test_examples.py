import runpy
import shutil

import polars as pl
import pytest

from tests.services import ROOT
from twotower import Project
from twotower_serving.retrieval.requests import RecommendRequest

pytestmark = pytest.mark.slow

EXAMPLES = ROOT / "examples"


def test_riders_are_offered_offices_in_the_morning_and_bars_at_night(tmp_path):
    runpy.run_path(EXAMPLES / "rides" / "make_data.py")["main"](tmp_path)
    project = Project(shutil.copy(EXAMPLES / "rides" / "spec.yaml", tmp_path))
    project.run(local=True)
    homes = pl.read_csv(tmp_path / "trips.csv").unique("rider_id").sort("rider_id").head(20)

    def first_places(retriever, hour):
        for rider, lat, lon in homes.select("rider_id", "pickup_lat", "pickup_lon").iter_rows():
            time = f"2025-06-06T{hour}"
            asked = RecommendRequest(user_id=rider, lat=lat, lon=lon, time=time, explain=True)
            yield retriever.recommend(asked)["items"][0]["label"].split()[0]

    with project.open() as retriever:
        assert list(first_places(retriever, "08:15")).count("Office") >= 15
        assert list(first_places(retriever, "23:15")).count("Bar") >= 15


def test_a_downstream_model_keeps_its_accuracy_thanks_to_the_rotation(tmp_path, capsys):
    runpy.run_path(EXAMPLES / "downstream.py")["main"](tmp_path)
    rows = capsys.readouterr().out.splitlines()[-5:]
    before, after, unrotated, _, commonest = (float(row.split("|")[3]) for row in rows)
    assert before > 3 * commonest
    assert after > 0.85 * before
    assert unrotated < before / 2
