"""A value means the same in a table, over HTTP, in a batch and to the MLflow model."""

import json
import unicodedata
from datetime import timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import END
from tests.features.ingest.exports import read_dataset
from twotower import EmbedRequest, Project, RecommendRequest
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.feature_kinds import KINDS
from twotower_core.spec import Spec
from twotower_serving.retrieval.frame_encoding import encode_frame, ids_of
from twotower_serving.retrieval.request_encoding import encode_request

FEATURES = {kind: kind for kind in KINDS}
EVENTS = {"path": "events", "user": "user_id", "item": "item", "time": "time", "query": "query"}
SPEC = Spec.parse({"name": "shop", "events": EVENTS | {"features": FEATURES}}, Path())


def spellings(value):
    """The ways in which exports and clients write one value."""
    if isinstance(value, int):
        return [value, float(value), str(value), f"{value}.0", f" {value}.00\t"]
    decomposed = unicodedata.normalize("NFD", value)
    return [value, decomposed, f" {decomposed}\xa0", value.replace(" ", "\xa0")]


def spelled(values):
    return values.flatmap(
        lambda value: st.tuples(st.just(value), st.sampled_from(spellings(value)))
    )


words = st.from_regex(r"[a-cé한Å0-9]{1,4}( [a-cé]{1,3})?", fullmatch=True)
labels = spelled(st.integers(-5, 10**6) | words)


@given(labels, labels, labels, spelled(words), st.integers(-9, 9) | st.floats(-9, 9), st.booleans())
def test_every_way_in_gives_the_same_value(user, category, tag, text, number, tags_as_list):
    tags = [tag[1]] if tags_as_list else tag[1]
    context = {"category": category[1], "tags": tags, "text": text[1], "number": number}
    row = {"user_id": user[1], "query": text[1], **context}
    expected = {
        "context.category": [str(category[0])],
        "context.tags": [[str(tag[0])]],
        "context.text": [text[0]],
        "context.number": [number],
        "query": [text[0]],
    }

    frame = pl.DataFrame([row | {"item": "a", "time": END}])
    dataset = read_dataset(SPEC, frames={"events": frame}).dataset
    catalogue = Catalogue.of(dataset.items, "UTC")
    body = {"user_id": user[1], "query": text[1], "context": context}
    request = RecommendRequest.parse(json.dumps(body).encode())
    for columns in (
        dataset.events,
        encode_request(request, SPEC, SPEC.signature, catalogue).columns,
        encode_frame(frame, SPEC.signature, catalogue)[0].columns,
    ):
        assert {name: columns[name].to_list() for name in expected} == expected
    assert (
        dataset.events["user"][0] == request.user_id == ids_of(frame, "user_id")[0] == str(user[0])
    )


@pytest.mark.parametrize("dtype", [pl.Float32, pl.Float64, pl.String])
def test_a_cells_neighbours_do_not_change_its_value(dtype):
    column = pl.Series([3.0, 3.5, 0.1, None]).cast(dtype)
    assert KINDS["category"].column(column).to_list() == ["3", "3.5", "0.1", None]
    assert KINDS["category"].column(column[:0]).dtype == pl.String


def test_a_tag_after_a_comma_is_no_decimal_place():
    assert KINDS["tags"].value("3,0") == KINDS["tags"].value([3.0, 0]) == ["3", "0"]


@pytest.mark.slow
def test_a_trained_model_answers_alike_on_every_path(simulation, tmp_path, monkeypatch):
    import mlflow

    spec = simulation.write(tmp_path)
    numbered = pl.col("customer_id").str.strip_prefix("u").cast(pl.Float64)
    simulation.users.with_columns(numbered).write_parquet(tmp_path / "users.parquet")
    events = simulation.events.with_columns(
        numbered,
        platform=pl.when(platform="ios").then(3.0).otherwise(3.5),
        weather=pl.when(pl.col("total") > 20).then(pl.lit("été")).otherwise("weather"),
    )
    events.write_parquet(tmp_path / "events.parquet")
    project = Project(spec)
    project.run(local=True)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/.twotower/mlflow/mlflow.db")
    model = mlflow.pyfunc.load_model(f"models:/{project.spec.name}@champion")

    user, lat, lon = events.select("customer_id", "lat", "lon").row(-1)
    place = {"lat": lat, "lon": lon, "time": END + timedelta(hours=23)}

    def answers(live, user, context):
        feed = live.recommend(RecommendRequest(user_id=user, context=context, **place))
        batch = live.recommend_batch(pl.DataFrame([{"user_id": user} | context | place]), 10)
        vector = live.embed(EmbedRequest(user_id="nobody", context=context, **place))["vector"]
        assert not feed["cold"]
        assert [item["score"] for item in feed["items"]] == pytest.approx(batch["score"], abs=1e-4)
        np.testing.assert_allclose(model.predict([context | place])[0], vector, atol=1e-5)
        return [*batch["score"], *vector]

    with project.open(search="memory") as live:
        clean = answers(live, str(int(user)), {"platform": "3", "weather": "été"})
        assert (
            answers(live, user, {"platform": "3"})
            != clean
            != answers(live, user, {"weather": "été"})
        )

        @given(*(st.sampled_from(spellings(value)) for value in (int(user), 3, "été")))
        def any_spelling(user, platform, weather):
            assert answers(live, user, {"platform": platform, "weather": weather}) == clean

        any_spelling()
