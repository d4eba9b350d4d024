import hashlib
import tracemalloc
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from polars.testing import assert_frame_equal

from tests.conftest import END
from tests.features.ingest.exports import read_dataset
from twotower.simulator import simulate
from twotower_core.data.clock import DAY
from twotower_core.data.market import Market
from twotower_core.errors import InputError
from twotower_core.ragged import owners_of
from twotower_core.reach import reach
from twotower_core.spec import Spec


def reach_of_sessions(simulation):
    market = Market(simulation.spec, simulation.dataset())
    everything = np.arange(len(market.catalogue))
    return market, reach(market.catalogue, market.sessions.requests, everything)


def test_the_arguments_alone_decide_the_tables():
    first, again, other = (simulate(events=500, seed=seed, end=END) for seed in (1, 1, 2))
    for table in ("events", "items", "users", "hours"):
        assert_frame_equal(getattr(first, table), getattr(again, table))
    assert not first.events.equals(other.events)


def test_a_seed_keeps_its_meaning():
    simulation = simulate(events=500, seed=1, end=END, shelves=True)
    tables = (simulation.events, simulation.users, simulation.items.drop("dishes"))
    text = "".join(table.write_csv() for table in tables)
    assert hashlib.sha256(text.encode()).hexdigest().startswith("6a69f857988618f9")


@pytest.fixture
def small_cohorts(monkeypatch):
    monkeypatch.setattr("twotower.simulator.cohorts.COHORT_ROWS", 400)


@pytest.mark.usefixtures("small_cohorts")
@pytest.mark.parametrize(("events", "users"), [(1501, 70), (2, 1000), (900, 2)])
def test_cohorts_add_up_to_one_market(events, users):
    simulation = simulate(events, users, items=130, cities=1, end=END)
    log = simulation.events
    assert len(simulation.cohorts) > 1
    assert (len(log), simulation.users["customer_id"].n_unique()) == (events, users)
    assert simulation.users["customer_id"].is_sorted() and log["created_at"].is_sorted()
    assert log["visit_id"].n_unique() == log.n_unique(["visit_id", "customer_id"])
    day = (pl.col("created_at") - END).dt.total_microseconds() // DAY
    assert log.n_unique(day) == log.n_unique([day, "weather"])
    market, within = reach_of_sessions(simulation)
    sessions = market.sessions
    assert within.mask[owners_of(sessions.offsets), market.log.item[sessions.events]].all()


@pytest.mark.usefixtures("small_cohorts")
@pytest.mark.parametrize("events", [400, 1000])
def test_its_events_can_be_replaced(tmp_path, events):
    whole = simulate(events, end=END)
    fewer = replace(whole, events=whole.events.head(50))
    fewer.write(tmp_path)
    assert_frame_equal(pl.read_parquet(tmp_path / "events.parquet"), whole.events.head(50))
    assert_frame_equal(fewer.users, whole.users)


def test_writing_takes_no_more_memory_for_more_events(tmp_path, monkeypatch):
    monkeypatch.setattr("twotower.simulator.cohorts.COHORT_ROWS", 5000)

    def peak(events):
        simulation = simulate(events, items=120, end=END)
        tracemalloc.start()
        try:
            simulation.write(tmp_path)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(50_000) < 1.3 * peak(10_000)
    assert pl.read_parquet(tmp_path / "events").height == 10_000  # None of the first is left.


def test_it_has_the_size_and_the_window_asked_for():
    simulation = simulate(events=2000, users=70, items=130, cities=4, days=9, end=END)
    times = simulation.events["created_at"]
    assert (len(simulation.events), len(simulation.users), len(simulation.items)) == (2000, 70, 130)
    assert simulation.items["city"].n_unique() == 4
    assert times.is_sorted() and times.max() < END and (END - times.min()).days == 8


@settings(max_examples=8)
@given(st.integers(0, 1000), st.integers(1, 12), st.booleans(), st.booleans())
def test_every_event_is_in_reach(seed, cities, hours, shelves):
    simulation = simulate(800, cities=cities, seed=seed, end=END, hours=hours, shelves=shelves)
    market, within = reach_of_sessions(simulation)
    sessions = market.sessions
    assert within.mask[owners_of(sessions.offsets), market.log.item[sessions.events]].all()
    assert (market.catalogue.hours is not None) == hours
    assert bool(market.dataset.events["group"].count()) == shelves


@pytest.mark.parametrize("in_reach", [50, 400])
def test_the_density_can_be_set(in_reach):
    market, within = reach_of_sessions(simulate(600, items=4000, cities=2, in_reach=in_reach))
    near = (within.km < market.catalogue.radius_km).sum(axis=1)
    assert near.mean() == pytest.approx(in_reach, rel=0.25)


def test_people_have_mealtimes_diets_and_habits(simulation):
    local = pl.col("created_at").dt.convert_time_zone("America/New_York").dt.hour()
    orders = simulation.events.filter(action="order").join(simulation.users, on="customer_id")
    orders = orders.join(simulation.items, on="store_id").filter(city="Atlanta").sort("created_at")

    def share(cuisines, *conditions, **values):
        return orders.filter(*conditions, **values)["cuisine"].is_in(cuisines).mean()

    breakfast, meat = ["Coffee", "Bakery", "Brunch"], ["Burgers", "Sushi", "Chinese", "Mexican"]
    assert share(breakfast, local.is_between(6, 9)) > 3 * share(breakfast, local.is_between(18, 21))
    assert share(meat, diet="anything") > 1.3 * share(meat, diet="vegetarian")
    discoveries = orders.select(pl.struct("customer_id", "store_id").is_first_distinct().mean())
    assert 0.15 < discoveries.item() < 0.7


@pytest.mark.usefixtures("small_cohorts")
@pytest.mark.parametrize("events", [400, 1000])
@pytest.mark.parametrize("format", ["parquet", "csv"])
def test_the_written_files_read_back_as_its_dataset(tmp_path, format, events):
    simulation = simulate(events, end=END, shelves=True)
    path = simulation.write(tmp_path, format)
    reading, expected = read_dataset(Spec.load(path)), simulation.dataset()
    assert path.read_text().startswith("# Simulated")
    assert not reading.summary.set_aside
    for table in ("events", "items", "users"):
        assert_frame_equal(getattr(reading.dataset, table), getattr(expected, table))


@pytest.mark.parametrize("size", [{"cities": 13}, {"items": 2, "cities": 3}, {"days": 0}])
def test_impossible_sizes_are_refused(size):
    with pytest.raises(InputError, match="must be"):
        simulate(**size)
