"""The offline store, the rolling window and the export, when they are in an object store."""

import numpy as np
import polars as pl
import pytest

from tests.features.shop import Shop, at
from tests.features.vectors import publish_vectors
from twotower_core.runtime.parquet import scan_parquet
from twotower_core.runtime.storage import Storage, StorageError
from twotower_core.settings import Settings
from twotower_features.materialization import pruning
from twotower_features.materialization.erasure import erase_user
from twotower_features.repository import repo_storage

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unregistered")]

ORDERS = [(user, item, 10 * n + 1) for n, item in enumerate("abcde") for user in ("ann", "bob")]


def test_a_bucket_comes_to_hold_what_a_home_does(bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(pruning, "KEPT_SNAPSHOTS", 1)

    def files_after_all_kinds_of_change(settings):
        shop = Shop(settings).under(history=2, features={"age": "number"})
        shop.materialize(ORDERS, 35, users={"id": ["ann"], "user.age": [30]})
        shop, users = shop.under(history=2, features={"age": "category"}), {"id": ["ann"]}
        for window, cutoff in ((ORDERS[4:], 50), (ORDERS, 20)):  # It rolls; then a backfill.
            shop.materialize(window, cutoff, users=users | {"user.age": ["old"]})
        publish_vectors(shop, "1", at(60), {"ann": [1, 2], "bob": [3, 4]}, {"a": [0, 1]})
        pruning.prune(shop.spec, settings)
        erase_user(shop.spec, settings, "bob")
        repo, rows = repo_storage(shop.spec, settings), {}
        for name in sorted(name for name in repo.names() if name.endswith(".parquet")):
            table = pl.read_parquet(repo.read(name)).drop("created_timestamp", strict=False)
            rows.setdefault(name.rpartition("/")[0], []).extend(map(repr, table.rows()))
        return {folder: sorted(own) for folder, own in rows.items()}

    found = files_after_all_kinds_of_change(Settings(home=tmp_path / "a", storage_uri=bucket.url))
    assert found == files_after_all_kinds_of_change(Settings(home=tmp_path / "b"))
    assert all(found[folder] for folder in ("expiry", "embeddings", "offline/user_history"))
    assert "bob" not in repr(found)
    assert not list((tmp_path / "a").rglob("*.parquet"))


def test_an_update_fetches_little_of_the_offline_store(bucket, tmp_path, monkeypatch):
    from s3fs import S3FileSystem

    times = np.random.default_rng(0).uniform(0, 1e5, (1000, 80))
    orders = [(f"u{user}", "a", time) for (user, _), time in np.ndenumerate(times)]
    shop = Shop(Settings(home=tmp_path, storage_uri=bucket.url))
    shop.materialize(orders, 2e5)
    stored = sum((repo_storage(shop.spec, shop.settings) / "offline").sizes().values())
    fetched, call = [], S3FileSystem._call_s3

    async def counted(system, method, *arguments, **keys):
        answer = await call(system, method, *arguments, **keys)
        if method == "get_object" and "/offline/" in keys["Key"]:
            fetched.append(answer["ContentLength"])
        return answer

    monkeypatch.setattr(S3FileSystem, "_call_s3", counted)
    assert shop.materialize([*orders, ("u1", "b", 2e5)], 3e5).users == 1
    assert 0 < sum(fetched) < stored / 2


def test_a_query_that_loses_its_files_names_the_storage(bucket):
    with pytest.raises(StorageError, match="TWOTOWER_STORAGE_URI"):
        scan_parquet(Storage(bucket.url), ["a", "b"], {"user": pl.String()}).collect()
