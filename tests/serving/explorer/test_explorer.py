import threading
from contextlib import contextmanager
from dataclasses import replace

import httpx
import polars as pl
import pytest
import uvicorn
import yaml
from playwright.sync_api import expect

from tests.conftest import END, Home
from tests.pages import MARKUP, background, overflows
from tests.services import free_port
from twotower import Project
from twotower.simulator import simulate
from twotower_core.privacy import LOOPBACK
from twotower_serving.api.app import create_app
from twotower_serving.explorer import item_map
from twotower_serving.retrieval.reloader import ReleaseReloader

pytestmark = pytest.mark.slow

KEY = "a-key-for-the-tests"


@contextmanager
def serving(home, api_key=None):
    reloader = ReleaseReloader(
        home.spec, home.settings.model_copy(update={"api_key": api_key}), "champion", "memory"
    )
    config = uvicorn.Config(create_app(reloader), LOOPBACK, free_port(), log_config=None)
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        while thread.is_alive() and not server.started:
            thread.join(0.02)
        yield f"http://{LOOPBACK}:{config.port}"
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="module")
def url(live):
    with serving(live) as address:
        yield address


@pytest.fixture(scope="module")
def shelves_url(tmp_path_factory):
    """A market with shelves, no locations and markup in every name, behind an API key."""
    market = simulate(events=2000, items=80, cities=1, end=END, hours=False, shelves=True)
    market = replace(market, items=market.items.with_columns(name=MARKUP + pl.col("store_id")))
    path = market.write(tmp_path_factory.mktemp("shelves"))
    spec = yaml.safe_load(path.read_text())
    del spec["events"]["location"], spec["items"]["location"], spec["items"]["radius_km"]
    path.write_text(yaml.safe_dump(spec | {"serving": {"publish_embeddings": False}}))
    Project(path).run(local=True)
    with serving(Home(path), KEY) as address:
        yield address


@pytest.fixture(scope="module")
def regular(simulation):
    """A busy user, but not the busiest, whom the page may open with."""
    counts = simulation.events["customer_id"].value_counts()
    return counts.sort("count", "customer_id")["customer_id"][-10]


@pytest.fixture
def explorer(watched, url, regular):
    """The page with a regular's dinnertime feed on it."""
    after(watched, lambda: watched.goto(url))
    after(watched, lambda: enter(watched, "#user", regular))
    watched.fill("#hour", "3")
    after(watched, lambda: watched.fill("#hour", "19"), "T19")
    return watched


def enter(page, field, text):
    page.fill(field, text)
    page.press(field, "Tab")


def after(page, action, containing=""):
    """The feed's answer to an action, once the page shows it."""
    with page.expect_response(lambda r: "/feed?" in r.url and containing in r.url) as caught:
        action()
    answer = caught.value.json()
    expect(page.locator("#feed")).to_have_attribute("aria-busy", "false")
    return answer | {"asked": dict(httpx.URL(caught.value.url).params)}


def shown(page, rows="#feed li"):
    return page.locator(rows).evaluate_all("rows => rows.map(row => row.dataset.id)")


def test_the_feed_is_the_one_the_api_gives_at_that_local_time(explorer, url, simulation):
    answer = after(explorer, lambda: explorer.fill("#hour", "12"))
    asked = answer["asked"]
    offset = {"America/New_York": "-04:00", "Europe/London": "+01:00"}[answer["zone"]]
    feed = httpx.post(f"{url}/v1/recommend", json=asked | {"time": asked["time"] + offset, "k": 20})
    names = dict(simulation.items.select("store_id", "name").iter_rows())

    assert shown(explorer) == [item["id"] for item in feed.json()["items"]] != []
    expect(explorer.locator("#feed .label")).to_have_text([names[id] for id in shown(explorer)])
    expect(explorer.locator("#feed .why")).to_have_count(len(shown(explorer)))
    expect(explorer.locator("#feed-note")).to_be_empty()
    for item in answer["items"]:
        assert sum(item["parts"].values()) == pytest.approx(item["score"], abs=1e-3)


def test_the_history_is_the_users_newest_first(explorer, simulation, regular):
    events = simulation.events.filter(customer_id=regular).reverse()
    assert shown(explorer, "#history li") == events["store_id"].head(50).to_list()
    expect(explorer.locator("#history-note")).to_have_text(f"{len(events)} events")


def test_the_hour_and_a_search_change_the_feed(explorer, simulation):
    dinner, dish = shown(explorer), simulation.events["search_text"].drop_nulls().mode().min()
    after(explorer, lambda: explorer.fill("#search", dish), "query=")
    searched = shown(explorer)
    after(explorer, lambda: explorer.fill("#hour", "7"))
    assert searched != dinner
    assert shown(explorer) != searched


def test_a_click_moves_the_user_and_a_drag_does_not(explorer):
    start = after(explorer, lambda: explorer.fill("#hour", "18"))["asked"]
    box = explorer.locator("#map").bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    explorer.mouse.move(x, y)
    explorer.mouse.down()
    explorer.mouse.move(x - 30, y + 30, steps=3)
    explorer.mouse.up()
    assert after(explorer, lambda: explorer.fill("#hour", "19"))["asked"]["lat"] == start["lat"]

    north_east = {"x": box["width"] - 70, "y": 8}
    moved = after(explorer, lambda: explorer.click("#map", position=north_east))["asked"]
    assert float(moved["lat"]) > float(start["lat"]) and float(moved["lon"]) > float(start["lon"])


def test_it_jumps_between_cities(explorer):
    def jump(city):
        return after(explorer, lambda: explorer.select_option("#area", label=f"{city} · 75 items"))

    london, atlanta = jump("London"), jump("Atlanta")
    assert (london["zone"], atlanta["zone"]) == ("Europe/London", "America/New_York")
    assert london["items"] and all(item["y"] > 50 for item in london["items"])
    assert atlanta["items"] and all(item["y"] < 35 for item in atlanta["items"])


def test_a_trial_order_changes_the_feed_and_stores_nothing(explorer, url):
    before = after(explorer, lambda: explorer.fill("#hour", "18"))
    new = next(item["id"] for item in reversed(before["items"]) if not item["times"])
    tried = after(explorer, lambda: explorer.click(f"#feed [data-id={new}] .order"))

    assert [item["score"] for item in tried["items"]] != [item["score"] for item in before["items"]]
    assert shown(explorer, "#history .trial") == [new]
    assert (
        httpx.get(f"{url}/v1/explorer/feed", params=before["asked"]).json()["items"]
        == before["items"]
    )
    assert after(explorer, lambda: explorer.click("#undo")) == before


def test_an_item_shows_its_score_and_similar_items(explorer):
    first = shown(explorer)[0]
    explorer.locator("#feed .label").first.click()
    expect(explorer.locator("#similar li")).to_have_count(6)
    expect(explorer.locator("#parts dt")).to_have_text(
        ["taste", "popularity", "distance", "repeat", "score"]
    )
    assert first not in shown(explorer, "#similar li")


@pytest.mark.parametrize("user", ["", MARKUP])
def test_someone_unknown_gets_a_feed(explorer, user):
    assert after(explorer, lambda: enter(explorer, "#user", user))["items"]
    expect(explorer.locator("#history-empty")).to_be_visible()


def test_it_fits_a_phone_in_light_and_dark(explorer):
    explorer.set_viewport_size({"width": 360, "height": 700})
    assert not overflows(explorer)
    assert background(explorer, "dark") < 50 and background(explorer, "light") > 200


def test_the_map_sends_a_bounded_sample_and_wraps_at_the_date_line(url, monkeypatch):
    def dots(**view):
        return httpx.get(f"{url}/v1/explorer/map", params=view).json()

    west_of_the_line = dots(x=179, y=40, across=100, up=30)
    assert len(west_of_the_line) == 75 and all(dot["x"] < -80 for dot in west_of_the_line)
    monkeypatch.setattr(item_map, "MOST_DOTS", 10)
    assert len(dots(x=0, y=0, across=180, up=90)) == 10


@pytest.mark.parametrize(
    "path",
    [
        "static/nothing.js",
        "static/..%2Fviews.py",
        "v1/explorer/map?x=nan&y=0&across=1&up=1",
        "v1/explorer/feed?lat=91&lon=0",
        "v1/explorer/feed?lat=nan&lon=0",
        "v1/explorer/feed?lat=1",
        "v1/explorer/visit?user_id=",
        "v1/explorer/feed?time=0001-01-01T00:00",
        "v1/explorer/feed?lat=0&lon=0&group=nowhere",
        "v1/explorer/similar?item_id=nothing",
    ],
)
def test_bad_input_gets_a_reason(url, path):
    answer = httpx.get(f"{url}/{path}")
    assert answer.is_client_error and answer.json()["detail"]


def test_with_a_key_and_shelves_and_no_locations_names_stay_text(watched, shelves_url):
    page = watched
    assert httpx.get(f"{shelves_url}/v1/explorer/overview").status_code == 401
    page.goto(shelves_url)
    page.locator("#key").fill("wrong")
    page.locator("#key").press("Enter")
    expect(page.locator("#key-note")).to_contain_text("refused")
    page.locator("#key").fill(KEY)
    everything = after(page, lambda: page.locator("#key").press("Enter"))

    expect(page.locator("#hint")).to_contain_text("laid out by taste")
    assert all(abs(complex(item["x"], item["y"])) <= 1.001 for item in everything["items"])
    assert after(page, lambda: enter(page, "#group", "offers"))["items"] != everything["items"]
    page.locator("#feed .label").first.click()
    for labels in ("#feed .label", "#history .label", "#similar .label", "#item-name"):
        expect(page.locator(labels).first).to_contain_text(MARKUP)
    enter(page, "#group", MARKUP)
    expect(page.locator("#problem")).to_contain_text(MARKUP)
    assert page.locator("img").count() == 1
