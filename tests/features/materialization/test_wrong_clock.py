"""A run under a wrong clock holds up no later run."""

from contextlib import contextmanager
from datetime import datetime

import polars as pl
import pytest

from tests.features.materialization.test_materialize import publish_users
from tests.features.shop import at
from twotower_features.materialization.embeddings import published_release
from twotower_features.materialization.materialize import materialized_through

HOUR, DAY = 3600, 86_400
ORDERS = [("ann", "a", 1), ("ann", "b", HOUR + 1), ("bob", "c", 2 * HOUR + 1)]


@pytest.fixture
def clock():
    @contextmanager
    def showing(seconds):
        class Clock(datetime):
            @classmethod
            def now(cls, zone):
                return at(seconds)

        with pytest.MonkeyPatch.context() as patch:
            for module in ("offline", "materialization.writer"):
                patch.setattr(f"twotower_features.{module}.datetime", Clock)
            yield seconds

    return showing


@pytest.mark.slow
def test_features_go_live_again_after_a_fast_clock(shop, clock):
    edited = shop.under(history=1)
    with clock(HOUR) as now:
        edited.materialize(ORDERS[:1], now, kept=[shop])
    with clock(30 * DAY) as now:
        edited.materialize([*ORDERS[:2], ("cat", "d", 2)], now, kept=[shop])
    with clock(3 * HOUR) as now:
        assert not edited.materialize(ORDERS, HOUR + 1, kept=[shop]).online
        assert shop.knows("cat")
        assert edited.materialize(ORDERS, now, kept=[shop]).online
        assert not edited.materialize(ORDERS, now - 1, kept=[shop]).online
    assert materialized_through(shop.spec, shop.settings) == at(3 * HOUR)
    assert (shop.seen("ann"), shop.seen("bob"), shop.knows("cat")) == ("ab", "c", False)
    assert shop.offline(2 * HOUR) == {"ann": ["a"]}
    assert shop.offline(3 * HOUR) == shop.offline(40 * DAY) == {"ann": ["b"], "bob": ["c"]}
    for folder in (shop.repo / "offline").iterdir():
        assert not (pl.read_parquet(folder / "*.parquet")["event_timestamp"] > at(now)).any()


def test_an_old_backfill_stays_offline_while_the_store_is_ahead(shop, clock):
    with clock(30 * DAY) as now:
        shop.materialize(ORDERS, now)
    with clock(5 * DAY):
        assert not shop.materialize(ORDERS[:1], 3 * DAY).online
    assert shop.seen("ann") == "ab"


def test_a_slow_clock_takes_no_event_offline(shop, clock):
    with clock(3 * HOUR) as now:
        shop.materialize(ORDERS, now)
    with clock(HOUR) as now:
        assert not shop.materialize(ORDERS, now).online
    assert shop.offline(3 * HOUR) == {"ann": ["b", "a"], "bob": ["c"]}


def test_vectors_go_live_again_after_a_fast_clock(shop, clock):
    for release, time in enumerate((HOUR, 30 * DAY, 2 * HOUR), start=1):
        with clock(time):
            export = publish_users(shop, str(release), time, ann=[release, 0])
    assert published_release(shop.spec, shop.settings) == "3"
    assert pl.read_parquet(export / "users.parquet")["release"].to_list() == ["3"]
    found = [shop.offline(time, "user_embedding", "release")["ann"] for time in (HOUR, 40 * DAY)]
    assert found == ["1", "3"]
