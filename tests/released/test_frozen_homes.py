"""A home stored by a released version opens whole, and answers as it did.

Each has two releases, a live event, a retraction, a closure and an erased user.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.released.freeze import END, feast_features, feeds, model_vectors
from twotower import Project

pytestmark = pytest.mark.slow


@pytest.fixture(params=sorted(Path(__file__).parent.glob("*.tar.xz")), ids=lambda path: path.name)
def frozen(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    return Project(tmp_path / "spec.yaml"), json.loads((tmp_path / "expected.json").read_text())


def assert_same_feeds(found, expected):
    for feed, wanted in zip(found, expected, strict=True):
        assert feed | {"items": None} == wanted | {"items": None}
        assert feed["items"] == [pytest.approx(item, abs=1e-3) for item in wanted["items"]]


def test_both_releases_give_the_feeds_that_they_gave(frozen):
    project, expected = frozen
    for search in ("memory", "milvus"):
        assert_same_feeds(feeds(project, expected["requests"], search), expected["feeds"]["2"])
    assert project.rollback() == "1"
    assert_same_feeds(feeds(project, expected["requests"]), expected["feeds"]["1"])


def test_the_mlflow_models_load(frozen):
    project, expected = frozen
    stores = expected["stores"]
    inputs = [{"item_id": stores[:3]}, {"item_ids": [stores[:2]], "time": [END]}]
    for version, wanted in expected["vectors"].items():
        for found, vectors in zip(model_vectors(project, version, inputs), wanted, strict=True):
            np.testing.assert_allclose(found, vectors, atol=1e-4)


def test_feasts_client_finds_the_features(frozen):
    project, expected = frozen
    assert feast_features(project, expected["users"], expected["labelled_at"]) == expected["feast"]


def test_the_pipeline_carries_on_and_forgets_nothing(frozen):
    project, expected = frozen
    project.refresh()
    assert project.run(local=True).record.champion == "2"

    for request, feed in zip(
        expected["requests"], feeds(project, expected["requests"]), strict=True
    ):
        offered = [item["id"] for item in feed["items"]]
        assert feed["cold"] == (request["user_id"] == expected["erased"])
        assert expected["closed"] not in offered
        if request["user_id"] == expected["users"][0] and "only_new" in request:
            assert expected["stores"][3] not in offered
    counts = feast_features(project, expected["users"], END)["online"]["event_count"]
    assert counts[1] == expected["feast"]["online"]["event_count"][1] - 1  # The retraction.
