"""The client gives the same values from both of Feast's stores, and only ever reads."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from tests.company import Company
from tests.services import free_port
from twotower_core.data.clock import DAY, to_micros
from twotower_core.data.feature_log import values_as_of
from twotower_core.errors import InputError, TwotowerError
from twotower_core.privacy import LOOPBACK
from twotower_core.redaction import traceback_of
from twotower_core.spec.signature import UserInputs

pytestmark = pytest.mark.slow

STAMP = datetime(2025, 3, 1, tzinfo=UTC)
ALL_KINDS = {
    "stats:orders": "number",
    "stats:share": "number",
    "stats:tier": "category",
    "stats:member": "category",
    "stats:likes": "tags",
    "stats:note": "text",
    "stats:rate": "category",
    "stats:diets": "tags",
}


@pytest.fixture(scope="module")
def company(tmp_path_factory):
    from feast import Field
    from feast.on_demand_feature_view import on_demand_feature_view
    from feast.types import Int64

    company = Company(tmp_path_factory.mktemp("company"))
    rows = pl.DataFrame(
        {
            "customer": [7, 8],
            "at": [STAMP.replace(tzinfo=None)] * 2,
            "n": [3, None],
            "share": pl.Series([0.1, float("nan")], dtype=pl.Float32),
            "tier": [2, None],
            "member": [True, False],
            "likes": [[" thai", "thai", "4.0"], []],
            "note": ["cafe\u0301 ", None],
            "rate": pl.Series([0.1, 2.0], dtype=pl.Float32),
            "diets": ["halal|vegan", "fish, chips"],
            "photo": [b"a", b"b"],
        }
    )
    mapping = {"customer": "customer_id", "n": "orders"}
    stats = company.add("stats", rows, ttl=timedelta(days=2), field_mapping=mapping)
    company.materialize()
    company.add("archive", rows.select("n", "at", customer_id=1)[:, ::-1], online=False)

    @on_demand_feature_view(sources=[stats], schema=[Field(name="x", dtype=Int64)], mode="python")
    def doubled(inputs):
        return {"x": [2 * each for each in inputs["orders"]]}

    company.store.apply([doubled])
    return company


@pytest.fixture
def own(company, tmp_path):
    return Company(shutil.copytree(company.repo, tmp_path / "own"))


def client_of(repo, features=ALL_KINDS, key="customer_id"):
    from twotower_features.feast_inputs.client import FeastClient

    return FeastClient(repo, UserInputs(feast={"key": key, "features": features}))


def test_both_stores_give_the_same_normalized_values_until_the_ttl_ends(company, monkeypatch):
    connections = []
    monkeypatch.setattr("socket.socket.connect", lambda _, address: connections.append(address))
    monkeypatch.setattr("socket.getaddrinfo", lambda host, *_, **__: connections.append(host))
    asked = [("7", 1), ("7", 2 * DAY), ("7", 0), ("7", 2 * DAY + 1), ("8", 1)]
    asked += [(id, 1) for id in ("007", "+7", "u7", "9", "9" * 19, "9" * 30)]
    ids = pl.Series([id for id, _ in asked])
    time = to_micros(STAMP) + np.array([later for _, later in asked])
    files, folder, client = company.files(), Path.cwd(), client_of(company.repo)

    online = client.online(ids, time, time)
    logs = [client.offline(view, ids, time.min(), time.max()) for view in client.views]
    tenth, nothing = float(np.float32(0.1)), (None,) * len(ALL_KINDS)
    seven = (3.0, tenth, "2", "true", ["thai", "4"], "café", str(tenth), ["halal", "vegan"])
    eight = (None, None, None, "false", None, None, "2", ["fish", "chips"])
    expected = [seven, seven, nothing, nothing, eight] + [nothing] * 6
    assert pl.DataFrame(online.columns).rows() == expected
    singly = [client.online(ids[[at]], time[[at]], time[[at]]) for at in range(len(ids))]
    assert pl.concat(pl.DataFrame(each.columns) for each in singly).rows() == expected
    assert pl.DataFrame(values_as_of(logs, ids, time)).equals(pl.DataFrame(online.columns))
    assert np.flatnonzero(online.too_new).tolist() == [2]
    assert (company.files(), Path.cwd(), connections) == (files, folder, [])


def test_feasts_offline_store_gives_the_log_that_a_local_file_does(own):
    def log():
        client = client_of(own.repo)
        return client.offline(client.views[0], pl.Series(["7", "8"]), 0, to_micros(STAMP) + DAY)

    local, store = log().sort("id"), own.store
    view = store.get_feature_view("stats")
    view.batch_source.file_options.uri = "stats.parq*"  # Only Feast's store takes a pattern.
    store.registry.apply_feature_view(view, store.project)
    assert local.height == 2
    assert log().sort("id").equals(local)
    pl.read_parquet(own.repo / "stats.parquet").drop("tier").write_parquet(
        own.repo / "stats.parquet"
    )
    with pytest.raises(InputError, match=r"lacks one of .*`tier`"):
        log()


def test_threads_share_a_client(company):
    def orders(id):
        return client.online(pl.Series([id]), time, time).columns["user.stats:orders"][0]

    client, time = (
        client_of(company.repo, {"stats:orders": "number"}),
        to_micros(STAMP) + np.ones(1, int),
    )
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(orders, ["7", "8"] * 100)) == [3.0, None] * 100


@pytest.mark.parametrize(
    ("features", "key", "message"),
    [
        ({"stat:orders": "number"}, "customer_id", "no view `stat`. Did you mean `stats`"),
        ({"stats:order": "number"}, "customer_id", "no `order`. Did you mean `orders`"),
        ({"stats:orders": "number"}, "user", "joined on `customer_id`, not on `user`"),
        ({"stats:note": "number"}, "customer_id", "String, which cannot be read as `number`"),
        ({"stats:likes": "category"}, "customer_id", "Make it `tags`"),
        ({"stats:photo": "text"}, "customer_id", "has the type Bytes"),
        ({"doubled:x": "number"}, "customer_id", "`doubled` is computed on demand"),
        ({"archive:n": "number"}, "customer_id", "`online=False`"),
    ],
)
def test_a_feature_that_cannot_be_used_is_refused_by_name(company, features, key, message):
    with pytest.raises(InputError, match=message):
        client_of(company.repo, features, key)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.drop("tier"), "lacks one of .*`tier`"),
        (lambda rows: rows.with_columns(n=pl.lit("many")), "do not fit the types"),
    ],
)
def test_a_source_that_does_not_match_its_view_is_bad_input(own, change, message):
    change(pl.read_parquet(own.repo / "stats.parquet")).write_parquet(own.repo / "stats.parquet")
    client = client_of(own.repo)
    with pytest.raises(InputError, match=message):
        client.offline(client.views[0], pl.Series(["7"]), 0, to_micros(STAMP) + DAY)


def test_what_is_missing_is_named_and_not_created(own):
    (own.repo / "online.db").unlink()
    with pytest.raises(TwotowerError, match="Cannot read the online store") as outage:
        client_of(own.repo).ping()
    assert not isinstance(outage.value, InputError)
    (own.repo / "registry.db").unlink()
    with pytest.raises(InputError, match="Run `feast apply`"):
        client_of(own.repo)
    assert not list(own.repo.glob("*.db"))
    with pytest.raises(InputError, match=r"there is no .*feature_store\.yaml"):
        client_of(own.repo / "elsewhere")


def test_an_sql_registry_is_read_and_never_written(tmp_path):
    file = tmp_path / "registry.sqlite"
    company = Company(tmp_path, registry={"registry_type": "sql", "path": f"sqlite:///{file}"})
    company.add("stats", pl.DataFrame({"customer_id": [7], "at": [STAMP], "orders": [3]}))
    with closing(sqlite3.connect(file)) as registry, registry:
        registry.execute("DELETE FROM feast_metadata")  # Feast puts these back when it opens it.
    company.configure(registry={"registry_type": "sql", "path": f"sqlite:///{file.name}"})
    files = company.files()
    client_of(tmp_path, {"stats:orders": "number"}).ping()
    assert company.files() == files


def test_no_message_has_a_credential(own, monkeypatch):
    def assert_hidden(kind):
        with pytest.raises(kind) as raised:
            client_of(own.repo).ping()
        assert "Hunter2" not in traceback_of(raised.value)

    (own.repo / "feature_store.yaml").write_text("password: [Hunter2-a")
    assert_hidden(InputError)
    own.configure(online_store={"type": "redis", "pasword": "Hunter2-b"})
    assert_hidden(InputError)

    def refuse(*_, **__):
        raise ConnectionError("the server refused Hunter2-c")

    address = f"{LOOPBACK}:{free_port()},password=Hunter2-c,db=1"
    own.configure(online_store={"type": "redis", "connection_string": address})
    monkeypatch.setattr("feast.infra.online_stores.redis.RedisOnlineStore.online_read", refuse)
    assert_hidden(TwotowerError)
