"""Coding and ordering agree with the plain ways."""

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twotower_features.ingest.values.cells import to_labels
from twotower_features.ingest.values.codes import Coded
from twotower_features.ingest.values.ordering import stable_order


def assert_coded_right(column):
    coded, labels = Coded.of(column, to_labels), to_labels(column)
    assert coded.values.equals(labels.drop_nulls().unique().sort())
    assert coded.values.gather(coded.codes).equals(labels)


@given(
    cells=st.lists(st.none() | st.text("1.0 é", max_size=3), max_size=300),
    dtype=st.sampled_from([pl.String, pl.Categorical(pl.Categories.random())]),
)
def test_codes_stand_for_the_converted_cells(cells, dtype):
    assert_coded_right(pl.Series(cells, dtype=dtype))


@pytest.mark.parametrize("distinct", [255, 256, 10**6])
def test_cells_that_share_a_slot_stay_apart(distinct):
    assert_coded_right(pl.Series(np.random.default_rng(0).integers(distinct, size=140_000)))


@given(
    seed=st.integers(0, 1000),
    count=st.integers(0, 400),
    keys=st.lists(st.tuples(st.integers(0, 62), st.integers(1, 9)), min_size=1, max_size=4),
)
def test_the_order_is_that_of_a_stable_sort(seed, count, keys):
    random = np.random.default_rng(seed)
    columns = [
        random.choice(random.integers(2**bits, size=distinct), count)
        + random.integers(-1, 1, count)
        for bits, distinct in keys
    ]
    order, is_repeat = stable_order(columns)
    assert order.tolist() == np.lexsort(columns[::-1]).tolist()
    rows = list(zip(*(each[order] for each in columns), strict=True))
    assert is_repeat.tolist() == [at > 0 and rows[at - 1] == row for at, row in enumerate(rows)]
