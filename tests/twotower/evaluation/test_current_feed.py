import pytest

from tests.training.evaluation.markets import day, ids, market_of
from twotower.evaluation.current_feed import read_feeds
from twotower_core.errors import InputError
from twotower_training.evaluation.baselines.given_feeds import GIVEN, GivenFeeds
from twotower_training.evaluation.splitting import held_out

HERE = {"lat": 10.0, "lon": 10.0}
ITEMS = [{"id": name, "radius_km": 5.0} | HERE for name in ("007", "7", "NA")]
ITEMS.append({"id": "far", "radius_km": 5.0, "lat": 20.0, "lon": 10.0})
MARKET = market_of([("ann", "7", 1, HERE), ("bob", "7", 2, HERE), ("ann", "7", 3, HERE)], ITEMS)


@pytest.fixture
def feeds(tmp_path):
    """The feeds of ann's, bob's and ann's sessions, and the count of rows set aside."""

    def read(*lines):
        (tmp_path / "feed.csv").write_text("\n".join(lines))
        listed, set_aside = read_feeds(MARKET, tmp_path / "feed.csv")
        return ids(
            MARKET, GivenFeeds.of(MARKET, listed)(held_out(MARKET, day(0)))[GIVEN]
        ), set_aside

    return read


@pytest.mark.parametrize(
    "lines",
    [
        ["customer,store", "ann,far", "ann,NA", "ann,007", "ann,NA"],
        ["User ID;Item ID;Rank", "ann;007;10", "ann;far;1", "ann;NA;9"],
        ["user_id,item_id,score", "ann,007,-0.5", "ann,NA,0.1"],
    ],
)
def test_a_static_feed_is_ordered_and_kept_to_reach(feeds, lines):
    assert feeds(*lines) == ([["NA", "007"], [], ["NA", "007"]], 0)


def test_a_session_gets_the_newest_feed_that_is_not_from_its_future(feeds):
    lines = ["ann,007,2024-01-02", "ann,7,2024-01-03", "ann,NA,2024-01-05", "bob,7,2024-01-04"]
    assert feeds("customer,store,at", *lines) == ([["007"], [], ["7"]], 0)


def test_unusable_rows_are_counted(feeds):
    assert feeds("customer,store", "bob,gone", ",7", "bob,", "bob,7") == ([[], ["7"], []], 3)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["who,store", "ann,7"], "user ids, named `customer` or `user_id`. It has `who`, `store`"),
        (["customer,store", "ann,s7"], "row 2: `store` is `s7`.*not in the catalogue"),
        (["customer,store,rank", "ann,7,top"], "`rank` is `top`, which is not a number"),
    ],
)
def test_a_file_that_cannot_be_scored_is_refused(feeds, lines, message):
    with pytest.raises(InputError, match=message):
        feeds(*lines)
