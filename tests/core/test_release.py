import json
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from scipy.stats import ortho_group

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.history import History
from twotower_core.errors import TwotowerError
from twotower_core.model.popularity import COUNTS, Popularity
from twotower_core.model.score import score
from twotower_core.release import Release
from twotower_core.release_manifest import FORMAT
from twotower_core.spec.signature import Signature


@pytest.fixture(scope="module")
def popularity(market):
    return Popularity.of(market, market.end)


def embedded(release, market, popularity, rows):
    items, sessions = release.embed_items(market.catalogue, popularity), market.sessions.take(rows)
    history = sessions.history(market.log, release.signature.model.history)
    return items, release.embed_queries(market.catalogue, items, sessions.requests, history)


def scores(release, market, popularity, *rows):
    items, queries = embedded(release, market, popularity, np.array(rows))
    km = np.ones((len(rows), len(items.vectors)), np.float32)
    return score(queries, queries.vectors @ items.vectors.T, km, np.arange(len(items.vectors)))


def test_a_request_scores_the_same_alone_and_in_a_batch(release, market, popularity):
    rows = [900, 0, 1500, 1501]
    alone = np.concatenate([scores(release, market, popularity, row) for row in rows])
    assert scores(release, market, popularity, *rows) == pytest.approx(alone, abs=1e-4)


def test_a_saved_release_scores_the_same_and_holds_no_address(
    release, market, popularity, tmp_path
):
    release.save(tmp_path / "release")
    loaded = Release.load(tmp_path / "release")
    assert (
        scores(loaded, market, popularity, 900) == scores(release, market, popularity, 900)
    ).all()
    assert loaded.trained_through == release.trained_through
    assert {path.suffix for path in tmp_path.glob("*/*")} == {".json", ".parquet", ".safetensors"}
    assert market.spec.events.path not in (tmp_path / "release/release.json").read_text()


@pytest.mark.parametrize("name", ["release.json", "weights.safetensors", "vocabulary.parquet"])
def test_a_damaged_release_is_refused(release, tmp_path, name):
    release.save(tmp_path / "release")
    path = tmp_path / "release" / name
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    with pytest.raises(TwotowerError, match="corrupt"):
        Release.load(tmp_path / "release")


def test_a_release_holds_its_signature_and_no_other_key_of_the_spec(release, market, tmp_path):
    release.save(tmp_path / "release")
    stored = json.loads((tmp_path / "release/release.json").read_text())["signature"]
    assert set(stored) == {"timezone", "model", "events", "items", "users"}
    assert stored["items"]["features"]["price"] == "number"

    later = market.spec.model_dump() | {"schedule": {"new key": 1}}
    later["events"]["new key"] = 1
    assert Signature.of(later) == Release.load(tmp_path / "release").signature


def test_a_vocabulary_of_format_1_keeps_its_rows_under_normalized_values(release):
    stored = {"item.cuisine": pl.Series(["3", "3.0", "4.0", "e\u0301"])}
    vocabulary = replace(release.vocabulary, known=stored).renormalized()
    encoded = vocabulary.encode({"item.cuisine": pl.Series(["4", "\xe9", "3"])}, 3)
    assert encoded.tokens.tolist() == [2, 3, 0]


def test_a_release_without_feast_features_is_written_in_format_2(release, tmp_path):
    release.save(tmp_path / "release")
    manifest = (tmp_path / "release/release.json").read_text()
    assert json.loads(manifest)["format"] == 2
    assert "feast" not in manifest


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "release.json").write_text(json.dumps({"format": FORMAT + 1}))
    with pytest.raises(TwotowerError, match="Upgrade twotower"):
        Release.load(tmp_path)


def test_a_new_item_lands_beside_those_with_its_content_and_place(release, market, popularity):
    items = market.catalogue.items
    twins = items.with_columns(id="new " + pl.col("id")).drop("item.rating")
    catalogue = Catalogue.of(twins, market.spec.timezone)
    new = release.embed_items(catalogue, Popularity(np.zeros_like(popularity.columns)))
    old = release.embed_items(market.catalogue, popularity)
    nearest = (release.exported(new.vectors) @ release.exported(old.vectors).T).argmax(axis=1)
    assert (items["item.cuisine"].gather(nearest) == catalogue.items["item.cuisine"]).mean() > 0.9


def test_having_events_never_counts_against_an_item(release, market, popularity):
    items, queries = embedded(release, market, popularity, np.arange(0, 1500, 10))
    assert (queries.vectors[:, items.tower : items.tower + COUNTS] > 0).all()
    assert (queries.distance < 0).all()


def test_a_user_with_no_events_is_embedded_from_the_request(release, market, popularity):
    items = release.embed_items(market.catalogue, popularity)
    requests = replace(market.sessions.requests.take(np.array([5, 5, 5])), columns={})
    requests.lat[2] = requests.lon[2] = np.nan
    requests.time[1] += 6 * 3600 * 10**6
    queries = release.embed_queries(market.catalogue, items, requests, History.empty(3))
    assert np.isfinite(queries.vectors).all()
    assert len(np.unique(release.exported(queries.vectors), axis=0)) == 3


def test_alignment_finds_the_previous_space_and_changes_no_score(release, market, popularity):
    turn = ortho_group.rvs(len(release.rotation), random_state=0).astype(np.float32)
    previous = replace(release, rotation=turn)
    aligned = release.aligned_to(previous, market, popularity)
    items, queries = embedded(aligned, market, popularity, np.array([900]))
    assert aligned.exported(items.vectors) == pytest.approx(
        previous.exported(items.vectors), abs=1e-3
    )
    similarity = queries.vectors[:, : items.tower] @ items.vectors[:, : items.tower].T
    exported = aligned.exported(queries.vectors) @ aligned.exported(items.vectors).T
    assert exported == pytest.approx(similarity, abs=1e-3)
