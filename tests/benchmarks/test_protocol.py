from datetime import timedelta

import numpy as np
import polars as pl

from benchmarks.tasks import Task
from tests.training.evaluation.markets import START


def test_a_question_knows_the_past_only_and_is_scored_within_reach(tmp_path):
    def write(name, *events):
        rows = [(user, item, START + timedelta(days), 0.0, 0.0) for user, item, days in events]
        frame = pl.DataFrame(rows, ["user_id", "item_id", "time", "lat", "lon"], orient="row")
        frame.write_parquet(tmp_path / f"{name}.parquet")

    (tmp_path / "spec.yaml").write_text("items: {radius_km: 10}")
    items = pl.DataFrame({"item_id": ["a", "b", "c", "far"], "lat": [0, 0, 0, 1.0]}, strict=False)
    items.with_columns(lon=0.0).write_parquet(tmp_path / "items.parquet")
    write("events", ("ann", "a", 0))
    write("future", ("ann", "a", 1), ("ann", "b", 1), ("bob", "far", 2), ("ann", "b", 3))
    asked = []

    def own_items(question, only_new):
        asked.append((question.position, question.history.tolist(), question.reach.tolist()))
        return np.unique(question.history)

    outcomes = Task.load(tmp_path).measure(own_items, 10)

    assert asked == [(0, [0], [0, 1, 2]), (3, [0, 0, 1], [0, 1, 2])]
    assert outcomes.rows() == [("ann", 0.5, 0.5, 0.0), ("ann", 1.0, 1.0, None)]
