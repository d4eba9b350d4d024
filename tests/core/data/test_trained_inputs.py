"""No input that training never saw moves a score."""

import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest

from tests.conftest import END
from twotower.simulator import simulate
from twotower_core.data.clock import DAY, HOUR
from twotower_core.data.dataset import EVENT_KEY, Dataset
from twotower_core.data.market import Market
from twotower_core.model.popularity import Popularity
from twotower_core.model.score import score
from twotower_core.reach import reach
from twotower_core.release import Release
from twotower_training.evaluation.splitting import default_split
from twotower_training.loop import fit

pytestmark = pytest.mark.slow

NOWHERE = {"lat": None, "lon": None}


@pytest.fixture(scope="module")
def full():
    simulation = simulate(events=1200, users=50, items=40, cities=1, days=30, end=END)
    return Market(simulation.spec, simulation.dataset())


def emptied(market, events=(), items=(), users=()):
    tables = market.dataset.events, market.dataset.items, market.dataset.users
    changed = (
        table.with_columns(**dict(each))
        for table, each in zip(tables, (events, items, users), strict=True)
    )
    dataset = Dataset.of(market.spec, *changed)
    return Market(
        market.spec, replace(dataset, events=dataset.events.unique(EVENT_KEY, maintain_order=True))
    )


def trained(market, folder):
    fit(market, default_split(market)).final.save(folder / "release")
    return Release.load(folder / "release")


def scores(release, market, requests=None, history=None):
    """Of every item by id, for the last sessions."""
    sessions = market.sessions.take(np.arange(len(market.sessions))[-30:])
    catalogue, rows = market.catalogue, np.arange(len(market.catalogue))
    requests = requests or sessions.requests
    items = release.embed_items(catalogue, Popularity.of(market, market.end))
    queries = release.embed_queries(
        catalogue, items, requests, history or sessions.history(market.log, 100)
    )
    km = reach(catalogue, requests, rows).km
    return score(queries, queries.vectors @ items.vectors.T, km, rows)[
        :, catalogue.id_rank.argsort()
    ]


@pytest.mark.parametrize(
    "never_seen",
    [
        {"events": NOWHERE},
        {"items": NOWHERE},
        {"events": {"query": None}},
        {"events": {"context.weather": None}},
        {"items": {"item.menu": None}},
        {"users": {"user.diet": None, "user.household": None}},
    ],
    ids=str,
)
def test_an_input_moves_scores_only_if_training_saw_it(full, never_seen, release, tmp_path):
    without = emptied(full, **never_seen)
    blind = trained(without, tmp_path)
    np.testing.assert_allclose(scores(blind, full), scores(blind, without), atol=1e-4)
    assert np.abs(scores(release, full) - scores(release, without)).max() > 0.01


def test_a_release_of_format_1_is_seen_to_have_learned_no_places(full, tmp_path):
    without = emptied(full, events=NOWHERE)
    trained(without, tmp_path)
    manifest = tmp_path / "release" / "release.json"
    stored = json.loads(manifest.read_text()) | {
        "format": 1,
        "spec": full.spec.model_dump(mode="json"),
    }
    del stored["inputs"], stored["signature"]
    manifest.write_text(json.dumps(stored))
    old = Release.load(tmp_path / "release")
    assert (old.inputs.request_places, old.inputs.item_places) == (False, True)
    np.testing.assert_allclose(scores(old, full), scores(old, without), atol=1e-4)


def test_the_hour_moves_no_score_of_a_model_that_learned_from_dates(full, tmp_path):
    dated = emptied(full, events={"time": pl.col("time").dt.truncate("1d")})
    release = trained(dated, tmp_path)
    sessions = dated.sessions.take(np.arange(len(dated.sessions))[-30:])
    requests, history = sessions.requests, sessions.history(dated.log, 100)
    evening = replace(requests, time=requests.time + 19 * HOUR + 7)
    stamped = replace(history, time=history.time + 13 * HOUR)
    np.testing.assert_allclose(
        scores(release, dated, evening, stamped), scores(release, dated), atol=1e-4
    )
    next_day = replace(requests, time=requests.time + DAY)
    assert np.abs(scores(release, dated, next_day) - scores(release, dated)).max() > 0.01
