from datetime import timedelta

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
