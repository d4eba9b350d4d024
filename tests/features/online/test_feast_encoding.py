"""Our bytes against Feast's own."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from twotower_features.online import feast_encoding

pytestmark = pytest.mark.slow

texts = st.text(max_size=5) | st.sampled_from(["x" * 127, "é" * 64, "x" * 20_000])
integers, doubles = st.integers(-(2**63), 2**63 - 1), st.floats(allow_nan=False)

TYPES = {
    "string_val": (pl.String(), texts),
    "int64_val": (pl.Int64(), integers),
    "double_val": (pl.Float64(), doubles),
    "bool_val": (pl.Boolean(), st.booleans()),
    "string_list_val": (pl.List(pl.String), st.lists(texts)),
    "int64_list_val": (pl.List(pl.Int64), st.lists(integers, max_size=30)),
    "double_list_val": (pl.List(pl.Float64), st.lists(doubles, max_size=30)),
    "float_list_val": (pl.List(pl.Float32), st.lists(st.floats(allow_nan=False, width=32))),
}


@pytest.mark.parametrize("field", TYPES)
@given(data=st.data())
def test_values_are_feasts(field, data):
    from feast.protos.feast.types.Value_pb2 import Value

    dtype, elements = TYPES[field]
    rows = data.draw(st.lists(st.none() | elements, min_size=2, max_size=6))
    messages = [Value(**{field: {"val": row} if isinstance(row, list) else row}) for row in rows]
    feasts = [message.SerializeToString() for message in messages]
    assert feast_encoding.encode(pl.Series(rows, dtype=dtype)) == feasts
    assert feast_encoding.encode(pl.Series(rows, dtype=dtype)[1:]) == feasts[1:]
    assert feast_encoding.decode(feasts, dtype) == rows


@given(texts)
def test_keys_are_feasts(user):
    from feast.infra.key_encoding_utils import serialize_entity_key
    from feast.protos.feast.types.EntityKey_pb2 import EntityKey

    key = EntityKey(join_keys=["user_id"], entity_values=[{"string_val": user}])
    assert feast_encoding.entity_key(
        feast_encoding.key_prefix("user_id"), user
    ) == serialize_entity_key(key)
