import uuid
from functools import cache

import pytest
from fastapi.testclient import TestClient

from tests.conftest import END
from twotower_core.data.market import Market


@pytest.fixture(scope="session")
def tiny_release():
    """Trains, once for each similarity, a model whose quality does not matter."""
    from twotower.simulator import simulate
    from twotower_training.evaluation.splitting import default_split
    from twotower_training.loop import fit

    simulation = simulate(events=600, users=30, items=60, cities=1, days=30, end=END)

    @cache
    def train(similarity):
        model = simulation.spec.model.model_copy(update={"similarity": similarity, "dimensions": 8})
        market = Market(simulation.spec.model_copy(update={"model": model}), simulation.dataset())
        return fit(market, default_split(market)).final

    return train


@pytest.fixture(scope="module")
def client(live):
    """The API over the shared home, searching through Milvus."""
    from twotower_serving.api.app import create_app
    from twotower_serving.retrieval.reloader import ReleaseReloader

    app = create_app(ReleaseReloader(live.spec, live.settings, "champion", "milvus"))
    with TestClient(app, base_url="http://127.0.0.1") as client:
        yield client


@pytest.fixture(scope="session")
def visit(simulation):
    """A known user, at the time and place of the log's last event."""
    last = simulation.events.row(-1, named=True)
    place = {"lat": last["lat"], "lon": last["lon"]}
    return {"user_id": last["customer_id"], "time": last["created_at"].isoformat(), **place}


@pytest.fixture
def newcomer(visit):
    return visit | {"user_id": uuid.uuid4().hex}
