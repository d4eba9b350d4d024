import json
from datetime import timedelta
from importlib.metadata import version

import numpy as np
import pytest

from tests.conftest import END
from twotower import EmbedRequest, InputError, Project
from twotower_features.views import repo_folder
from twotower_serving.registry.versions import tracking_uri

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model(live):
    import mlflow

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_TRACKING_URI", tracking_uri(live.settings))
        return mlflow.pyfunc.load_model(f"models:/{live.spec.name}@champion")


def test_it_embeds_items_and_queries_as_the_api_does(live, model, market):
    from feast import FeatureStore

    user, lat, lon = market.dataset.events.select("user", "lat", "lon").row(0)
    items = market.catalogue.ids.head(3).to_list()
    moment = {"lat": lat, "lon": lon, "time": END + timedelta(hours=1), "query": "pizza"}
    with Project(live.path).open(search="memory") as api:
        expected = api.embed(EmbedRequest(user_id=user, item_ids=items, **moment))

    history = [f"user_history:{name}" for name in ("item_ids", "times", "kinds", "lats", "lons")]
    profile = [f"user_profile:{name}" for name in live.spec.users.features]
    store = FeatureStore(repo_path=repo_folder(live.spec, live.settings))
    features = store.get_online_features(history + profile, [{"user_id": user}]).to_df()
    assert model.predict(features.assign(**moment))[0] == pytest.approx(
        expected["vector"], abs=1e-5
    )
    assert model.predict({"item_id": items}) == pytest.approx(
        np.array([item["vector"] for item in expected["items"]])
    )


def test_a_list_of_items_is_enough_for_a_query(model, market):
    first, second = market.catalogue.ids.head(2)
    vectors = model.predict({"item_ids": [[first], [second], [], [first, "unknown"]]})
    assert np.isfinite(vectors).all()
    assert vectors[0] != pytest.approx(vectors[1])
    assert vectors[0] == pytest.approx(vectors[3], abs=1e-5)


def test_what_it_cannot_embed_is_refused(model):
    with pytest.raises(InputError, match="not in this release's catalogue"):
        model.predict({"item_id": ["unknown"]})
    with pytest.raises(InputError, match="by their history"):
        model.predict({"user_id": ["u001"]})
    with pytest.raises(InputError, match=r"no input `item_idz`. Did you mean `item_id"):
        model.predict({"item_idz": ["s001"]})
    with pytest.raises(InputError, match="items, which have no `lat`"):
        model.predict({"item_id": ["s001"], "lat": [40.7]})
    with pytest.raises(InputError, match="Request 2: `lat`"):
        model.predict({"lat": [40.7, 140.7], "lon": [-74, -74]})


def test_places_alone_are_enough_for_queries(model, live):
    vectors = model.predict({"lat": [40.7, 40.7], "lon": [-74, -74], "time": [END, END]})
    assert vectors.shape == (2, live.spec.model.dimensions)
    assert vectors[0] == pytest.approx(vectors[1])
    assert model.predict({"lat": [40.7, 40.7], "lon": [-74, -74]}).shape == vectors.shape


def test_it_states_its_columns_and_its_requirements(model, live):
    inputs, outputs = model.metadata.get_input_schema(), model.metadata.get_output_schema()
    assert {"item_id", "item_ids", "lat", "platform", "plan"} <= set(inputs.optional_input_names())
    assert outputs.inputs[0].shape == (-1, live.spec.model.dimensions)
    (requirements,) = live.settings.home.rglob("requirements.txt")
    assert f"twotower=={version('twotower')}" in requirements.read_text().split()


@pytest.mark.parametrize(
    "body",
    [
        {"inputs": [{"item_ids": ["s001"], "time": "2025-06-01T00:00:00Z"}]},
        {"inputs": {"item_ids": [["s001"]], "time": ["2025-06-01T00:00:00Z"]}},
    ],
)
def test_mlflows_scoring_server_gives_the_same_vector(model, body):
    from mlflow.pyfunc.scoring_server import invocations

    schema = model.metadata.get_input_schema()
    reply = invocations(json.dumps(body), "application/json", model, schema)
    expected = model.predict({"item_ids": [["s001"]], "time": [END]})
    np.testing.assert_allclose(json.loads(reply.response)["predictions"], expected, atol=1e-6)
