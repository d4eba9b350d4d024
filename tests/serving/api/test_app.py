"""The routes, over a home that the pipeline made."""

import re
import time
import uuid
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import schemathesis
from hypothesis import given, settings
from prometheus_client.parser import text_string_to_metric_families
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from tests.serving.steps import ids, post, serving
from twotower_core.data.clock import to_datetime
from twotower_core.ranking import rank
from twotower_serving.retrieval.reloader import open_retriever
from twotower_serving.retrieval.requests import MOST_BYTES

pytestmark = pytest.mark.slow

JSON = {"Content-Type": "application/json"}


def feed(client, request, **more):
    return post(client, "recommend", request | {"k": 1000} | more)


def test_a_request_scores_the_same_in_evaluation_and_over_http(client, live, market):
    with open_retriever(live.spec, live.settings, search="memory") as retriever:
        index = retriever.index
    catalogue, everyone = market.catalogue, market.sessions
    sessions = everyone.take(np.linspace(0, len(everyone) - 1, 40).astype(int))
    requests, history = sessions.requests, sessions.history(market.log, live.spec.model.history)
    queries = index.release.embed_queries(catalogue, index.items, requests, history)
    feeds = rank(catalogue, index.items, requests, queries, 20, available=catalogue.available)

    for n in range(len(sessions)):
        request = {
            "user_id": market.log.user_ids[int(sessions.user[n])],
            "time": to_datetime(requests.time[n]).isoformat(),
            "lat": requests.lat[n],
            "lon": requests.lon[n],
            "query": requests.columns["query"][n],
            "context": {c: requests.columns[f"context.{c}"][n] for c in live.spec.events.features},
        }
        answer, expected = feed(client, request, k=20), feeds.take(np.array([n]))
        assert answer["degraded"] == []
        assert set(ids(answer)) == set(catalogue.ids[expected.rows])
        scores = [item["score"] for item in answer["items"]]
        np.testing.assert_allclose(scores, expected.score, atol=1e-3)


def test_options_narrow_a_feed(client, visit, simulation):
    everything = feed(client, visit)
    assert not everything["cold"]
    assert ids(feed(client, visit, k=3)) == ids(everything)[:3]
    assert ids(feed(client, visit, exclude=[ids(everything)[0], "gone"])) == ids(everything)[1:]

    near = [item["id"] for item in everything["items"] if item["distance_km"] < 3]
    assert 0 < len(near) < len(ids(everything))
    assert set(ids(feed(client, visit, max_km=3))) == set(near)

    had = set(simulation.events.filter(customer_id=visit["user_id"])["store_id"])
    new = [item for item in ids(everything) if item not in had]
    assert ids(feed(client, visit, only_new=True)) == new != ids(everything)


def test_the_parts_of_a_score_add_up(client, visit):
    items = feed(client, visit, explain=True)["items"]
    assert all(item["label"] for item in items)
    assert any(item["parts"]["repeat"] for item in items)
    for item in items:
        assert sum(item["parts"].values()) == pytest.approx(item["score"], abs=1e-3)
    assert feed(client, visit, lat=0, lon=0, explain=True)["items"] == []


def test_rank_scores_what_it_is_given_in_reach_or_not(client, visit, simulation):
    offered = {item["id"]: item["score"] for item in feed(client, visit)["items"]}
    catalogue = simulation.items["store_id"].to_list()
    answer = post(client, "rank", visit | {"item_ids": [*catalogue, catalogue[0], "gone"]})
    scores = [item["score"] for item in answer["items"]]
    assert (sorted(ids(answer)), answer["unknown"]) == (sorted(catalogue), ["gone"])
    assert scores == sorted(scores, reverse=True)
    in_reach = {item["id"]: item["score"] for item in answer["items"] if item["in_reach"]}
    assert in_reach == pytest.approx(offered, abs=1e-3)
    assert post(client, "rank", visit | {"item_ids": [], "explain": True})["items"] == []


def test_embed_and_similar_agree_with_the_scores(client, visit):
    items = feed(client, visit, explain=True)["items"]
    answer = post(client, "embed", visit | {"item_ids": [item["id"] for item in items]})
    vectors = np.array([item["vector"] for item in answer["items"]])
    taste = [item["parts"]["taste"] for item in items]
    np.testing.assert_allclose(vectors @ answer["vector"], taste, atol=1e-3)

    unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    cosines = dict(zip(ids(answer)[1:], unit[1:] @ unit[0], strict=True))
    here = {key: visit[key] for key in ("lat", "lon", "time")}
    similar = post(client, "similar", {"item_id": items[0]["id"], "k": 1000, **here})
    assert {each["id"]: each["score"] for each in similar["items"]} == pytest.approx(
        cosines, abs=1e-4
    )
    anywhere = post(client, "similar", {"item_id": items[0]["id"], "k": 100})
    assert [item["distance_km"] for item in anywhere["items"]] == [None] * 100


def test_an_event_counts_once_until_it_is_retracted_and_a_trial_is_not_kept(client, newcomer):
    before = feed(client, newcomer)
    item, earlier = ids(before)[-1], "2025-05-30T12:00:00Z"
    events = {"events": [newcomer | {"item_id": item, "time": earlier}]}
    tried = feed(client, newcomer, trial=[{"item_id": item, "time": earlier}])
    assert before["cold"] and not tried["cold"]
    assert feed(client, newcomer)["items"] == before["items"] != tried["items"]

    for _ in range(2):
        assert post(client, "events", events)["accepted"] == 1
        assert feed(client, newcomer)["items"] == tried["items"]
    post(client, "events/retract", events)
    assert feed(client, newcomer)["items"] == before["items"]


def test_a_request_for_now_sees_an_event_from_a_clock_that_is_ahead(client, newcomer, simulation):
    asked = {key: newcomer[key] for key in ("user_id", "lat", "lon")}
    item = simulation.items["store_id"][0]
    for ahead, cold in [(timedelta(days=1), True), (timedelta(seconds=100), False)]:
        event = asked | {"item_id": item, "time": (datetime.now(UTC) + ahead).isoformat()}
        post(client, "events", {"events": [event]})
        answer = post(client, "rank", asked | {"item_ids": [item]})
        assert answer["cold"] == cold
        assert answer["items"][0]["score"] is not None


def test_a_request_with_no_place_takes_the_last_known_one(client, newcomer, simulation):
    nowhere = {key: newcomer[key] for key in ("user_id", "time")}
    refused = client.post("/v1/recommend", json=nowhere)
    assert refused.status_code == 422
    assert "`lat` and `lon`" in refused.json()["detail"]
    post(client, "events", {"events": [newcomer | {"item_id": simulation.items["store_id"][0]}]})
    assert feed(client, nowhere)["items"] == feed(client, newcomer)["items"] != []


def test_ids_are_only_ever_text(client, newcomer):
    odd = f"""{uuid.uuid4()}" or row >= 0 or "'); --\0%*[\n\U0001f355"""
    request = newcomer | {"user_id": odd, "query": odd, "exclude": [odd]}
    best = ids(feed(client, request))[0]
    post(client, "events", {"events": [newcomer | {"user_id": odd, "item_id": best}]})
    assert best not in ids(feed(client, request, only_new=True))
    assert feed(client, request, user_id=odd[:-1])["cold"]


@pytest.mark.parametrize(
    ("route", "body", "message"),
    [
        ("recommend", {"user_id": 1, "group": "aisle"}, "No item is in the group `aisle`"),
        ("recommend", {"user_id": 1, "context": {"wether": "sun"}}, "Did you mean `weather`"),
        ("recommend", {"user_id": 1, "context": {"weather": ["sun"]}}, "one value"),
        ("recommend", {"user_id": 1, "exclude": [1] * 10_001}, "at most 10000"),
        ("similar", {"item_id": "gone"}, "`gone` is not in the catalogue"),
        ("embed", {}, "`user_id`, `item_ids` or both"),
        ("events", {"events": [{"user_id": 1, "item_id": 1, "kind": "oder"}]}, "`order`"),
        ("events", {"events": [{"user_id": 1, "item_id": 1}] * 1001}, "at most 1000"),
        ("events/retract", {"events": [{"user_id": 1, "item_id": 1}]}, "`time`"),
    ],
)
def test_a_mistake_gets_a_sentence(client, route, body, message):
    reply = client.post(f"/v1/{route}", json=body)
    assert reply.status_code == 422
    assert message in reply.json()["detail"]


def test_a_body_must_be_json_of_a_limited_size(client):
    def status(content, headers=JSON):
        return client.post("/v1/events", content=content, headers=headers).status_code

    assert status(b'{"events": []}') == 200
    assert status(b'{"events": []}', {"Content-Type": "text/plain"}) == 415
    assert status(b" " * (MOST_BYTES + 1)) == status(iter([b" " * MOST_BYTES, b"{}"])) == 413
    assert status(b"") == status(b"\xff") == status(b"[" * 100_000) == 422


def test_the_docs_load_nothing_from_outside(client):
    page = client.get("/docs").text
    assert "//" not in page
    assert all(client.get(url).is_success for url in re.findall(r'(?:src|href)="(.+?)"', page))


def test_metrics_count_answers_and_tell_ages(client, newcomer):
    def scrape():
        families = text_string_to_metric_families(client.get("/metrics").text)
        return {sample.name: sample.value for family in families for sample in family.samples}

    feed(client, newcomer)
    before = scrape()
    feed(client, newcomer)
    after = scrape()
    for name in ("twotower_answers_total", "twotower_cold_answers_total"):
        assert after[name] == before[name] + 1
    assert after["twotower_release"] == after["twotower_ready"] == 1
    assert 0 < after["twotower_feature_age_seconds"] < 3600


def test_no_generated_request_breaks_the_server_or_its_description(own_home):
    conformance = [status_code_conformance, content_type_conformance, response_schema_conformance]
    with serving(own_home, "--search", "memory") as (_, client):
        api = schemathesis.openapi.from_url(f"{client.base_url}/openapi.json")
        for operation in api.get_all_operations():
            for mode in schemathesis.GenerationMode:

                @settings(max_examples=15)
                @given(operation.ok().as_strategy(generation_mode=mode))
                def call(case):
                    case.call_and_validate(checks=[not_a_server_error, *conformance])

                if operation.ok().body:
                    call()


def test_a_write_lists_the_ids_that_the_catalogue_lacks_and_stores_them(client, newcomer):
    event = {"user_id": newcomer["user_id"], "time": newcomer["time"]}
    events = {"events": [event | {"item_id": item} for item in ("s008", 8, "8")]}
    for route in ("events", "events/retract"):
        written = post(client, route, events)
        assert (written["accepted"], written["unknown"]) == (3, ["8"])
    assert post(client, "items/close", {"item_ids": [8]})["unknown"] == ["8"]
    assert "8" in client.get("/v1/items/closed").json()["item_ids"]
    assert post(client, "items/reopen", {"item_ids": [8, "s008"]})["unknown"] == ["8"]


def test_a_frozen_export_shows_in_the_age_of_the_newest_event(client, simulation):
    age = float(
        re.search(r"^twotower_newest_event_age_seconds (.*)", client.get("/metrics").text, re.M)[1]
    )
    assert age == pytest.approx(
        time.time() - simulation.events["created_at"].max().timestamp(), abs=60
    )
