import orjson
import polars as pl

from tests.services import free_port
from twotower import RecommendRequest
from twotower_core.settings import Settings
from twotower_features.journal.journal import Journal
from twotower_serving.api.served_log import ServedLog, folder


def test_an_erased_user_is_not_logged_while_redis_is_down(simulation, tmp_path):
    spec, settings = simulation.spec, Settings(home=tmp_path)
    Journal(spec, settings).erase("ann")
    down = settings.model_copy(update={"redis_url": f"redis://127.0.0.1:{free_port()}"})
    log = ServedLog(spec, down, "champion")
    with log.writing():
        for user in ("ann", "bob"):
            log.add("recommend", RecommendRequest(user_id=user), orjson.dumps({"items": []}), "UTC")
    assert pl.read_parquet(folder(spec, settings).path / "*/*.parquet")["user_id"].to_list() == [
        "bob"
    ]
