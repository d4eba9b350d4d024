from datetime import UTC, datetime, timedelta

import orjson
import polars as pl
import pytest

from tests.s3 import bucket  # noqa: F401
from tests.services import free_port, redis_server
from twotower import RecommendRequest
from twotower_core.settings import Settings
from twotower_features.journal.journal import Journal
from twotower_serving.api.served_log import ServedLog, erase_user, folder, prune


def serve(log, *users):
    with log.writing():
        for user in users:
            log.add("recommend", RecommendRequest(user_id=user), orjson.dumps({"items": []}), "UTC")


def logged(spec, settings):
    root = folder(spec, settings)
    tables = (pl.read_parquet(root.read(name)) for name in root.names())
    return pl.concat(tables)["user_id"].sort().to_list()


def test_an_erased_user_is_not_logged_while_redis_is_down(simulation, tmp_path):
    spec, settings = simulation.spec, Settings(home=tmp_path)
    Journal(spec, settings).erase("ann")
    down = settings.model_copy(update={"redis_url": f"redis://127.0.0.1:{free_port()}"})
    serve(ServedLog(spec, down, "champion"), "ann", "bob")
    assert logged(spec, settings) == ["bob"]


@pytest.mark.slow
def test_an_erasure_in_one_home_reaches_what_others_log(simulation, tmp_path, bucket):  # noqa: F811
    spec, port = simulation.spec, free_port()
    shared = {"redis_url": f"redis://127.0.0.1:{port}", "storage_uri": bucket.url}
    replica, worker = (Settings(home=tmp_path / name, **shared) for name in "ab")
    log = ServedLog(spec, replica, "champion")
    with redis_server(tmp_path, port):
        serve(log, "ann", "bob")
        assert logged(spec, worker) == ["ann", "bob"]
        Journal(spec, worker).erase("ann")
        erase_user(spec, worker, "ann")
    serve(log, "ann", "cat")  # With Redis down.
    assert logged(spec, worker) == ["bob", "cat"]


@pytest.mark.parametrize(("days", "kept"), [(None, [0, 1, 2, 400]), (1, [0, 1]), (399, [0, 1, 2])])
def test_only_days_beyond_the_retention_are_pruned(simulation, tmp_path, days, kept):
    serving = simulation.spec.serving.model_copy(update={"log_days": days})
    spec, settings = (
        simulation.spec.model_copy(update={"serving": serving}),
        Settings(home=tmp_path),
    )
    root, today = folder(spec, settings), datetime.now(UTC).date()
    for name in (*(today - timedelta(days=age) for age in (0, 1, 2, 400)), "1999 notes"):
        root.write(f"{name}/0.parquet", b"")
    prune(spec, settings)
    assert {*root.children()} == {"1999 notes", *(str(today - timedelta(days=n)) for n in kept)}
