import numpy as np
import pytest

from twotower_core.model.score import DISTANCE_SCALES_KM, ItemVectors, Queries, score, score_parts

ITEMS = ItemVectors(np.float32([[1, 0, 2], [0, 1, 0], [1, 1, 1], [0, 0, 5]]), 2, np.empty((4, 0)))
QUERIES = Queries(
    vectors=np.float32([[2, 0, 1], [0, 3, 0]]),
    distance=np.float32([[-1, 0, 0], [0, 0, -2]]),
    repeat_offsets=np.array([0, 2, 3]),
    repeat_rows=np.array([1, 2, 3]),
    repeat=np.float32([10, 20, 30]),
)
ROWS = np.array([0, 2])
INNER = QUERIES.vectors @ ITEMS.vectors[ROWS].T


def test_the_bonus_goes_to_own_items_among_the_candidates():
    assert score(QUERIES, INNER, None, ROWS).tolist() == [[4, 23], [0, 3]]


def test_distance_counts_against_an_item_unless_it_is_unknown():
    near, far = DISTANCE_SCALES_KM[0], DISTANCE_SCALES_KM[-1]
    km = np.float32([[3 * near, np.nan], [0, far]])
    expected = np.array([[4 - np.log(4), 23], [0, 3 - 2 * np.log(2)]])
    assert score(QUERIES, INNER, km, ROWS) == pytest.approx(expected, abs=1e-5)


def test_the_parts_sum_to_the_score():
    km = np.float32([[1, 2], [3, 4]])
    parts = score_parts(QUERIES, ITEMS, km, ROWS)
    assert parts.taste.tolist() == [[2, 2], [0, 3]]
    total = parts.taste + parts.popularity + parts.distance + parts.repeat
    assert total == pytest.approx(score(QUERIES, INNER, km, ROWS), abs=1e-5)


def test_taking_a_query_keeps_its_bonus():
    second = QUERIES.take(np.array([1]))
    assert score(second, np.zeros((1, 4), np.float32), None, np.arange(4)).tolist() == [
        [0, 0, 0, 30]
    ]


def test_item_vectors_survive_saving(tmp_path):
    ITEMS.save(tmp_path)
    loaded = ItemVectors.load(tmp_path)
    assert (loaded.vectors.tolist(), loaded.tower) == (ITEMS.vectors.tolist(), 2)
