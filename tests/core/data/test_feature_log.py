import numpy as np
import polars as pl
from hypothesis import given
from hypothesis import strategies as st

from twotower_core.data.feature_log import feature_log, values_as_of

IDS, TIMES = st.sampled_from("ab"), st.integers(0, 8)


@given(
    st.lists(st.tuples(IDS, TIMES, st.none() | TIMES), unique=True),
    st.lists(st.tuples(IDS | st.just("c"), TIMES), min_size=1),
    st.none() | st.integers(1, 4),
)
def test_a_value_is_the_newest_that_was_known_strictly_before_and_has_not_expired(rows, asked, ttl):
    def expected(id, time):
        known = [
            (stamped, -1 if created is None else created, number)
            for number, (owner, stamped, created) in enumerate(rows)
            if owner == id and stamped < time and (created or 0) < time
        ]
        if not known or (ttl and time - max(known)[0] > ttl):
            return None
        return max(known)[2]

    schema = {"id": pl.String, "stamped": pl.Int64, "created": pl.Int64}
    log = feature_log(pl.DataFrame(rows, schema, orient="row").with_row_index("value"), ttl)
    ids, times = zip(*asked, strict=True)
    found = values_as_of([log], pl.Series(ids), np.array(times))
    assert found["value"].to_list() == [expected(*each) for each in asked]
