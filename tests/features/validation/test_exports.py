"""A broken export stops at validation, and an honest change does not."""

import json
from datetime import UTC, datetime, timedelta
from unittest import mock

import polars as pl
import pytest

from tests.features.validation.series import TIME, day, edited, events, market, permuted
from twotower_core.errors import InputError
from twotower_features.journal.journal import LiveEvent

pytestmark = pytest.mark.slow

NEW = day(60) <= TIME
UNPLACED = {"location": None, "hours": None, "groups": None, "listed": None, "radius_km": None}


def only_new(column, value):
    changed = pl.when(NEW).then(value).otherwise(column).alias(column)
    return {"events": events(0, 63).with_columns(changed)}


def items(**columns):
    return {"items": market().items.with_columns(**columns)}


def users(**columns):
    return {"users": market().users.with_columns(**columns)}


def most(table, share):
    return table.sample(fraction=share, seed=0)


BROKEN = {
    "events: the days of the previous export": lambda: {"events": events()[::2]},
    "events: the table has not shrunk": lambda: {"events": events(30, 60)},
    "events: the export ends no earlier": lambda: {"events": events(0, 59.5)},
    "events: no recent day has emptied": lambda: {
        "events": events(0, 61).filter(~TIME.is_between(day(57), day(60)))
    },
    "events: the items chosen were in reach": lambda: {"events": permuted(events())},
    "new events: the items chosen were in reach": lambda: {"events": permuted(events(0, 62), NEW)},
    "user and item ids have not been permuted": lambda: {
        "events": permuted(events(), column="customer_id")
    },
    "the kind `click` has not vanished": lambda: {
        "events": events().with_columns(action=pl.lit("order"))
    },
    "items: the table has not shrunk: found 60": lambda: {"items": market().items.head(60)},
    "users: the table has not shrunk": lambda: {"users": market().users.head(100)},
    "the catalogue has the items in use": lambda: only_new("store_id", "v2-" + pl.col("store_id")),
    "the opening hours have not lost rows": lambda: {"hours": most(market().hours, 0.55)},
    "the opening hours have not lost": lambda: {
        "hours": market().hours.head(market().hours.height * 55 // 100)
    },
    "the shelves have not lost rows": lambda: {"shelves": most(market().shelves, 0.55)},
    "`item.dishes` has not gone empty: found 0%": lambda: items(
        dishes=pl.when(False).then("dishes")
    ),
    r"`item.rating` has not grown in scale: .* (19|20)\b": lambda: items(
        rating=20 * pl.col("rating")
    ),
    "`item.price` has not shrunk in scale": lambda: items(price=pl.col("price") / 1000),
    "`radius_km` has not grown in scale": lambda: items(radius_km=1000 * pl.col("radius_km")),
    "`item.dishes` has not become one value": lambda: items(dishes=pl.lit(["pizza"])),
    "`item.menu` has not become one value": lambda: items(menu=pl.lit("lorem ipsum")),
    "`item.cuisine` still has its usual values": lambda: items(
        cuisine=pl.col("cuisine").rank("dense")
    ),
    "`user.household` has not grown in scale": lambda: users(household=20 * pl.col("household")),
    "`user.plan` has not become one value": lambda: users(plan=pl.lit("free")),
    "new events: `value` has not gone empty": lambda: only_new("total", None),
    "new events: `value` has not grown in scale": lambda: only_new("total", 100 * pl.col("total")),
    "new events: `context.platform` has not become one": lambda: only_new(
        "platform", pl.lit("ios")
    ),
    "new events: `context.platform` still has its usual": lambda: only_new(
        "platform", pl.col("platform").str.to_uppercase()
    ),
}


@pytest.mark.parametrize("cause", BROKEN)
def test_a_broken_export_stops_with_its_cause(series, cause):
    with pytest.raises(InputError, match=cause):
        series.check(**BROKEN[cause]())


def test_an_accepted_change_is_the_new_normal(series):
    cents = events(0, 66).with_columns(total=pl.when(NEW).then(100).otherwise(1) * pl.col("total"))
    series.run(events=cents.filter(day(61) > TIME), accept_changes=True)
    series.run(events=cents.filter(day(64) > TIME))
    series.run(events=cents)


def test_a_first_export_that_is_mostly_out_of_reach_stops(fresh):
    with pytest.raises(InputError, match=r"are out of reach, and at most 55% .* ids permuted"):
        fresh.check(events=permuted(events()))
    for accept_changes in (True, False):
        fresh.run(events=permuted(events()), accept_changes=accept_changes)


def test_permuted_ids_show_without_locations(fresh):
    spec = edited(items=UNPLACED)
    fresh.run(spec)
    with pytest.raises(InputError, match="user and item ids have not been permuted"):
        fresh.check(spec, events=permuted(events(0, 61)))
    with pytest.raises(InputError, match="new events: item ids have not been permuted"):
        fresh.check(spec, events=permuted(events(0, 63), NEW))


@pytest.mark.parametrize("table", ["events", "items"])
def test_a_join_that_lost_rows_stops(fresh, table):
    rows, key, column = {
        "events": (events(), "visit_id", "platform"),
        "items": (market().items, "store_id", "dishes"),
    }[table]
    spec = edited(**{table: {"join": {"path": "side.parquet", "using": key}}})
    side = rows.select(key, column).unique(key, maintain_order=True)
    side = side.explode(column) if table == "items" else side
    fresh.run(spec, **{table: rows.drop(column)}, side=side)
    with pytest.raises(InputError, match=f"{table}: the join with side.parquet for .*{column}"):
        fresh.check(spec, **{table: rows.drop(column)}, side=most(side, 0.55))


@pytest.mark.parametrize(
    "windows",
    [[(0, 60), (0, 60.05), (0, 61), (0, 90)], [(1, 61), (8, 68), (30, 90)], [(62, 90)]],
    ids=["growing", "rolling", "no overlap"],
)
def test_honest_series_pass(series, windows):
    for window in windows:
        assert all(check.passed for check in series.run(events=events(*window)).checks)


def test_a_backfill_passes_unless_it_lost_rows_and_is_not_remembered(series):
    before = (series.state / "profiles.json").read_bytes()
    series.run(cutoff=day(12.5))
    assert (series.state / "profiles.json").read_bytes() == before
    with pytest.raises(InputError, match="days of the previous export"):
        series.check(events=events()[::2], cutoff=day(12))


@pytest.mark.parametrize(
    ("table", "share", "passes", "cause"),
    [("events", 0.96, 2, "the days"), ("hours", 0.9, 1, "hours"), ("users", 0.85, 1, "users")],
)
def test_losses_cannot_creep(series, table, share, passes, cause):
    rows = events() if table == "events" else getattr(market(), table)
    for _ in range(passes):
        series.run(**{table: (rows := most(rows, share))})
    with pytest.raises(InputError, match=cause):
        series.check(**{table: most(rows, share)})


def without_latest_user(rows):
    return rows.filter(pl.col("customer_id") != pl.col("customer_id").get(TIME.arg_max()))


def test_the_newest_orders_may_be_cancelled_but_the_end_cannot_creep_back(series):
    rows = events()
    for _ in range(2):
        series.run(events=(rows := without_latest_user(rows)))
    with pytest.raises(InputError, match="the export ends no earlier"):
        series.check(events=without_latest_user(rows))


def test_retracted_events_are_not_missed(series):
    newest = (
        events().top_k(40, by=TIME).select("customer_id", "store_id", TIME.dt.epoch(), "action")
    )
    series.journal.retract([LiveEvent(*row) for row in newest.rows()])
    series.run()


@pytest.mark.parametrize("runs_before_the_rows_leave", [0, 1])
def test_erasing_a_user_with_most_events_passes(fresh, runs_before_the_rows_leave):
    bot = events(40, 60.5).with_columns(customer_id=pl.lit("the-bot"))
    bots = [bot.with_columns(TIME + timedelta(seconds=second)) for second in range(4)]
    with_bot = pl.concat([events(), *bots])
    fresh.run(events=with_bot)
    with pytest.raises(InputError, match="the days of the previous export"):
        fresh.check()
    fresh.journal.erase("the-bot")
    for _ in range(runs_before_the_rows_leave):
        fresh.run(events=with_bot)
    fresh.run()
    with pytest.raises(InputError, match="the days of the previous export"):
        fresh.check(events=most(events(), 0.8))


def test_delisted_stores_may_hold_much_of_the_past(series):
    busiest = events()["store_id"].value_counts(sort=True)["store_id"]
    for count, last in ((8, 61), (16, 62), (24, 63)):
        gone = pl.col("store_id").is_in(busiest.head(count).implode())
        tables = {
            "items": market().items.filter(~gone),
            "events": events(0, last).filter(~(gone & NEW)),
        }
        series.run(**tables)
    assert events().select(gone.mean()).item() > 0.4
    series.run(**tables, accept_changes=True)


def test_a_profile_from_a_fast_clock_blocks_nothing(fresh):
    ahead = datetime.now(UTC) - day(55)
    rows = events().with_columns(TIME + timedelta(days=ahead.days))
    clock = mock.Mock(now=lambda zone: datetime.now(zone) + timedelta(days=30))
    with (
        mock.patch("twotower_features.ingest.tables.events.datetime", clock),
        mock.patch("twotower_features.validation.validator.datetime", clock),
    ):
        assert fresh.run(events=rows).profile.history.last_event > datetime.now(UTC)
    fresh.run(events=rows.filter(datetime.now(UTC) > TIME))


def kinds(**weights):
    return {"events": {"kind": {"column": "action", "weights": weights}}}


EDITS = {
    "features": {"items": {"features": {"name": "text", "price": "category", "dishes": "text"}}},
    "kind removed": kinds(order=1),
    "kinds respelled": kinds(Click=0.2, ORDER=1, view=0.1),
    "no kinds": {"events": {"kind": None, "value": None}},
    "time zone": {"timezone": "Pacific/Auckland"},
    "no catalogue": {"items": None, "users": None},
    "radius": {"items": {"radius_km": 0.5}},
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_spec_edit_alone_passes_both_ways_and_hides_no_loss(series, edit):
    spec = edited(**EDITS[edit])
    naive = events().with_columns(TIME.dt.replace_time_zone(None))
    with pytest.raises(InputError, match="the export ends no earlier"):
        series.check(spec, events=events(0, 55))
    series.run(spec, events=naive)
    series.run(spec, events=naive)
    series.run()


def test_each_reading_has_its_own_profile_until_it_is_stale(series):
    spec, release = edited(items={"features": {"cuisine": "category"}}), market().spec
    rescaled = items(rating=20 * pl.col("rating"))
    series.run(release, set_aside=False)
    series.run(spec)
    with pytest.raises(InputError, match=r"`item\.rating` has not grown"):
        series.check(release, **rescaled, set_aside=False)
    series.run(spec, events=events(0, 61))
    series.check(release, **rescaled, events=events(0, 61))


def test_an_older_reading_may_not_end_before_the_last_accepted(series):
    series.run(edited(items={"features": {}}), events=events(0, 65))
    with pytest.raises(InputError, match="ends no earlier than its last reading"):
        series.check(events=events(0, 62))


def test_the_profile_of_version_0_1_is_compared_with(fresh):
    days = events()["created_at"].dt.date().cast(pl.String).value_counts()
    profile = {
        "daily_events": dict(days.rows()),
        "last_event": events()["created_at"].max().isoformat(),
        "kinds": ["click", "order"],
        "rows": {"events": events().height, "items": 120, "users": 300},
        "filled": {"events": {"user": 1.0}, "items": {"item.dishes": 1.0}, "users": {}},
    }
    (fresh.state / "profile.json").write_text(json.dumps(profile))
    with pytest.raises(InputError, match=r"(?s)ends no earlier.*`item.dishes` has not gone empty"):
        fresh.check(events=events(0, 55), **items(dishes=pl.when(False).then("dishes")))
    fresh.run(edited(**kinds(order=1)))
    assert not (fresh.state / "profile.json").exists()


def test_a_damaged_profile_names_its_remedy(series):
    (series.state / "profiles.json").write_text("[{")
    with pytest.raises(InputError, match=r"profiles.json is damaged.*--accept-changes"):
        series.check()
    series.run(accept_changes=True)
    series.check()


def test_nothing_that_is_stored_names_a_user_or_a_search(series):
    stored = "".join(file.read_text() for file in series.state.rglob("*.json"))
    values = {
        *events()["customer_id"],
        *events()["search_text"].drop_nulls(),
        *market().users["diet"],
    }
    assert [value for value in values if value and value in stored] == []


def test_any_known_weather_may_be_the_same_for_all_new_events(series):
    for weather in events()["weather"].unique():
        series.check(**only_new("weather", pl.lit(weather)))
