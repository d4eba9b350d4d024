"""Feast's own client and command line, on what we wrote."""

import shutil
import stat
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pandas as pd
import polars as pl
import pytest

from benchmarks.in_memory import stored
from tests.features.shop import Shop, at, shop_spec
from tests.features.vectors import publish_vectors
from tests.services import ROOT, free_port, redis_server
from twotower_core.data.clock import to_datetime
from twotower_core.data.market import Market
from twotower_core.settings import Settings
from twotower_features.lookup.users import UserStore
from twotower_features.materialization.erasure import erase_user
from twotower_features.materialization.materialize import materialize
from twotower_features.views import all_views, repo_folder

pytestmark = pytest.mark.slow

ORDERS = [("ann", "a", 1), ("ann", "b", 10), ("bob", "c", 3)]
LISTS = [f"user_history:{name}" for name in ("item_ids", "times", "kinds", "lats", "lons")]


def feast(repo):
    from feast import FeatureStore

    return FeatureStore(repo_path=str(repo))


def online(repo, features, **entity):
    found = feast(repo).get_online_features(features, [entity]).to_dict()
    return {name: values[0] for name, values in found.items() if name not in entity}


def offline(repo, features, times, **entities):
    labels = pd.DataFrame({**entities, "event_timestamp": times})
    return feast(repo).get_historical_features(labels, features).to_df()


def test_training_offline_and_online_agree_at_the_cutoff(market, settings):
    spec = market.spec
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"history": 6})})
    market = Market(spec, market.dataset)
    log, repo = market.log, repo_folder(spec, settings)
    time = int(np.sort(log.time)[len(log.time) // 4])  # An event lies exactly on the cutoff.
    cutoff = to_datetime(time)
    materialize(stored(market, settings), settings, cutoff - timedelta(days=2))
    materialize(stored(market, settings), settings, cutoff)

    before = np.add.reduceat(log.time < time, log.offsets[:-1], dtype=int)
    users = np.flatnonzero(before)
    ids = log.user_ids.gather(users).to_list()
    trained = log.history(users, log.offsets[users] + before[users], spec.model.history)

    times = np.full(len(ids), time)
    served = UserStore(spec, settings).read(ids, times, market.catalogue, spec.signature)
    np.testing.assert_equal(vars(served.history), vars(trained))
    for name, column in market.profiles.items():
        assert served.profile[name].equals(column.gather(users))

    for found in (
        feast(repo).get_online_features(LISTS, {"user_id": ids}).to_df(),
        offline(repo, LISTS, cutoff, user_id=ids),
    ):
        flat = {name: np.concatenate(found[name].tolist()) for name in found.columns[-5:]}
        assert found["times"].map(len).tolist() == np.diff(trained.offsets).tolist()
        assert flat["item_ids"].tolist() == market.catalogue.ids.gather(trained.item).to_list()
        weights = np.float32([spec.events.weights[kind] for kind in flat["kinds"]])
        np.testing.assert_equal(
            [flat["times"], weights, flat["lats"], flat["lons"]],
            [trained.time, trained.weight, trained.lat, trained.lon],
        )

    item = market.dataset.items.row(0, named=True)
    names = ["item_listing:lat", "item_listing:available", "item_attributes:dishes"]
    assert online(repo, [*names, "item_popularity:events_ever"], item_id=item["id"]) == {
        "lat": item["lat"],
        "available": item["available"],
        "dishes": item["item.dishes"],
        "events_ever": market.dataset.events.filter(
            pl.col("item") == item["id"], pl.col("time").dt.date() < cutoff.date()
        ).height,
    }


def test_an_offline_lookup_never_sees_its_own_time_or_later(tmp_path):
    shop = Shop(Settings(home=tmp_path))
    shop.materialize([("ann", "f", 2)], 10)
    shop.materialize(ORDERS, 10)
    shop.materialize(ORDERS, 20)
    shop.materialize([("bob", "c", 1)], 30)
    times = [at(seconds) for seconds in (9, 10, 19, 20, 30)]
    found = offline(shop.repo, ["user_history:event_count", *LISTS[:1]], times, user_id=["ann"] * 5)
    assert found["event_count"].fillna(0).tolist() == [0, 1, 1, 2, 0]
    assert found["item_ids"].dropna().map(list).tolist() == [["a"], ["a"], ["b", "a"]]


def test_lookups_keep_the_labels_and_agree_with_feasts_own_file_store(tmp_path):
    from feast import FeatureStore, RepoConfig

    shop = Shop(Settings(home=tmp_path))
    shop.materialize(ORDERS, 10)
    shop.materialize(ORDERS, 20)
    times = [at(seconds).replace(tzinfo=None) for seconds in (20, 10, 15, 20, 20)]
    users = ["ann", "ann", "bob", "ann", "nobody"]
    labels = pd.DataFrame({"user_id": users, "item_id": "a", "event_timestamp": times})
    features = ["user_history:event_count", "item_popularity:events_ever"]

    ours = feast(shop.repo).get_historical_features(labels, features, full_feature_names=True)
    assert ours.to_arrow()["user_history__event_count"].to_pylist() == [2, 1, 1, 2, None]
    assert ours.to_arrow()["item_popularity__events_ever"].to_pylist() == [0] * 5

    config = RepoConfig(project=shop.spec.slug, registry="registry.db", repo_path=shop.repo)
    stock = FeatureStore(str(shop.repo), config).get_historical_features(labels[:3], features[:1])
    assert stock.to_df().sort_values("event_timestamp")["event_count"].tolist() == [1, 1, 2]


def test_any_column_name_can_be_looked_up(settings):
    names = ["Plan Type", "a:b@c", "größe", 'it\'s "x"', "user_id", "event_timestamp"]
    shop = Shop(settings, shop_spec({"old": "number"}))
    shop.materialize(ORDERS, 10, users={"id": ["ann"], "user.old": [1]})
    shop.spec = shop_spec(dict.fromkeys(names, "category"))
    shop.materialize(ORDERS, 20, users={"id": ["ann"], **{f"user.{n}": [n] for n in names}})

    taken = ("user_id", "event_timestamp")
    wanted = {f"user.{name}" if name in taken else name: name for name in names}
    features = [f"user_profile:{name}" for name in wanted]
    assert online(shop.repo, features, user_id="ann") == wanted
    assert (
        offline(shop.repo, features, [at(20)], user_id=["ann"]).iloc[0][[*wanted]].tolist() == names
    )
    assert [column[0] for column in shop.read(["ann"]).profile.values()] == names

    shop.spec = shop_spec()
    shop.materialize(ORDERS, 30)
    assert "user_profile" not in [view.name for view in feast(shop.repo).list_feature_views()]


def test_embeddings_carry_their_release_and_time(settings):
    shop, features = Shop(settings), ["user_embedding:vector", "user_embedding:release"]
    for release, size in ((1, 2), (2, 3)):
        vectors = {"ann": [release] * size}
        publish_vectors(shop, str(release), at(10 * release), vectors, vectors)

    response = feast(shop.repo).get_online_features(features, [{"user_id": "ann"}])
    found = response.to_dict(include_event_timestamps=True)
    assert (found["vector"], found["release"]) == ([[2, 2, 2]], ["2"])
    assert found["vector__ts"] == [at(20).timestamp()]
    assert online(shop.repo, ["item_embedding:vector"], item_id="ann") == {"vector": [2, 2, 2]}
    past = offline(shop.repo, features, [at(19)], user_id=["ann"]).iloc[0]
    assert (past["vector"].tolist(), past["release"]) == ([1, 1], "1")

    erase_user(shop.spec, settings, "ann")
    assert online(shop.repo, features, user_id="ann") == {"vector": None, "release": None}


def test_the_command_line_works_on_a_moved_home_and_apply_destroys_nothing(tmp_path):
    Shop(Settings(home=tmp_path / "old")).materialize(ORDERS, 20)
    shop = Shop(Settings(home=shutil.move(tmp_path / "old", tmp_path / "new [home] #1")))

    def run(*arguments):
        command = [Path(sys.executable).with_name("feast"), "-c", shop.repo, *arguments]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    run("apply")
    assert "user_history" in run("feature-views", "list")
    assert online(shop.repo, LISTS[:1], user_id="ann") == {"item_ids": ["b", "a"]}
    assert offline(shop.repo, LISTS[:1], [at(20)], user_id=["bob"])["item_ids"][0] == ["c"]
    assert shop.materialize(ORDERS[1:], 30).users == 1
    assert not (tmp_path / "old").exists()


def test_a_damaged_registry_is_written_again(tmp_path):
    shop = Shop(Settings(home=tmp_path))
    shop.materialize(ORDERS, 20)
    (shop.repo / "registry.db").write_bytes((shop.repo / "registry.db").read_bytes()[:100])
    shop.materialize(ORDERS, 30)
    assert online(shop.repo, LISTS[:1], user_id="bob") == {"item_ids": ["c"]}


def test_a_password_reaches_feast_and_no_other_reader(tmp_path):
    port, password = free_port(), "1,$HOME=@ #'"
    url = f"redis://:{quote(password, safe='')}@127.0.0.1:{port}/3"
    shop = Shop(Settings(home=tmp_path / "home", redis_url=url))
    with redis_server(tmp_path, port, "--requirepass", password):
        shop.materialize(ORDERS)
        assert online(shop.repo, LISTS[:1], user_id="bob") == {"item_ids": ["c"]}
    files = (path for path in shop.repo.rglob("*") if path.is_file())
    holders = [file for file in files if b"HOME=@" in file.read_bytes()]
    assert [stat.S_IMODE(file.stat().st_mode) for file in holders] == [0o600]


def test_the_registry_can_be_a_sql_database(tmp_path):
    settings = Settings(home=tmp_path, feast_registry=f"sqlite:///{tmp_path}/shared.db")
    shop = Shop(settings, shop_spec({"plan": "category"}))
    shop.materialize(ORDERS, 10, users={"id": ["ann"], "user.plan": ["gold"]})
    assert online(shop.repo, ["user_profile:plan"], user_id="ann") == {"plan": "gold"}
    shop.spec = shop_spec()
    shop.materialize(ORDERS, 20)
    assert "user_profile" not in [view.name for view in feast(shop.repo).list_feature_views()]
    assert not (shop.repo / "registry.db").exists()


def test_serving_and_an_hourly_update_do_without_importing_feast(tmp_path):
    Shop(Settings(home=tmp_path)).materialize(ORDERS, 10)
    script = f"""
import sys
from tests.features.shop import *
shop = Shop(Settings(home=Path({str(tmp_path)!r})))
print(shop.materialize({ORDERS}, 20).users, len(shop.history("ann")), "feast" in sys.modules)
"""
    root = ROOT
    assert subprocess.check_output([sys.executable, "-c", script], cwd=root) == b"1 2 False\n"


def test_the_manual_lists_every_feature_and_its_example_runs(market, tmp_path, monkeypatch):
    page = (ROOT / "docs/features.md").read_text(encoding="utf-8")
    names = [name for view in all_views(shop_spec()) for name in (view.name, *view.features)]
    assert [name for name in names if f"`{name}`" not in page] == []

    monkeypatch.chdir(tmp_path)
    settings = Settings(home=tmp_path / ".twotower")
    materialize(stored(market, settings), settings, to_datetime(market.end))
    found = {}
    exec(page.partition("```python")[2].partition("```")[0], found)
    count = (market.dataset.events["user"] == "u002").sum()
    assert found["online"]["event_count"] == found["offline"]["event_count"].tolist() == [count]
