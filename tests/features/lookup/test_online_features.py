"""What serving makes of a store that has no features for its release."""

from types import SimpleNamespace

import numpy as np
import pytest
import redis

from tests.features.shop import LATE, Shop, at
from twotower_core.data.clock import to_micros
from twotower_core.settings import Settings
from twotower_serving.retrieval import online_features

pytestmark = pytest.mark.slow

ORDERS = [("ann", "a", 1)]


def ask(features, shop):
    release = SimpleNamespace(signature=shop.spec.signature)
    index = SimpleNamespace(catalogue=shop.catalogue, release=release)
    found = features.user("ann", np.array([to_micros(at(LATE))]), index, False, ())
    return found and len(found.history.item)


def test_an_emptied_redis_is_reported_until_it_is_refilled(
    tmp_path, redis_url, unregistered, monkeypatch
):
    monkeypatch.setattr(online_features, "_CHECK_SECONDS", 0)
    shop = Shop(Settings(home=tmp_path, redis_url=redis_url))
    shop.materialize(ORDERS)
    shop.journal.set_closed(["b"], True)
    features = online_features.OnlineFeatures(shop.spec, shop.settings)
    assert (ask(features, shop), features.closed(), features.working) == (1, {"b"}, True)

    with redis.from_url(redis_url) as client:
        client.flushall()
    for _ in range(2):
        assert (features.closed(), features.working) == ({"b"}, False)
        assert (ask(features, shop), features.working) == (None, False)
    shop.materialize(ORDERS)
    assert (features.closed(), features.working) == ({"b"}, True)
    assert shop.under().journal.closed() == {"b"}


def test_a_release_without_features_does_not_hold_up_one_with_them(shop):
    shop.materialize(ORDERS)
    features = online_features.OnlineFeatures(shop.spec, shop.settings)
    assert (ask(features, shop.under(history=1)), features.working) == (None, False)
    assert (ask(features, shop), features.working) == (1, True)
