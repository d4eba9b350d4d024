"""Features that change over time, and their values as of a moment, which never come from later."""

from collections.abc import Iterable

import numpy as np
import polars as pl

from twotower_core.arrays import Ints

# One feature view's rows, in the order in which they took effect. It has `id`, the features, and in
# microseconds the `time` that a row became known and the last moment before it `expires`.
FeatureLog = pl.DataFrame

NEVER = np.iinfo(np.int64).max


def feature_log(rows: pl.DataFrame, ttl: int | None) -> FeatureLog:
    """The log of rows with `id`, `stamped`, `created` (which may be null) and features.

    A row is known from the later of its two times, and lasts for `ttl` from its stamp. One that
    arrives after a row with a newer stamp never takes effect.
    """
    stamped = pl.col("stamped")
    return (
        rows.drop_nulls(["id", "stamped"])
        .with_columns(time=pl.max_horizontal(stamped, "created"))
        .sort("time", stamped, "created", maintain_order=True)
        .filter(stamped == stamped.cum_max().over("id"))
        .with_columns(expires=stamped + ttl if ttl else pl.lit(NEVER))
        .drop("stamped", "created")
    )


def values_as_of(logs: Iterable[FeatureLog], ids: pl.Series, time: Ints) -> dict[str, pl.Series]:
    """Each feature's value for each id, as known strictly before its time; null once expired."""
    columns: dict[str, pl.Series] = {}
    for log in logs:
        asked = pl.DataFrame({"id": ids, "time": time}).with_row_index("row").sort("time")
        found = asked.join_asof(
            log, on="time", by="id", allow_exact_matches=False, check_sortedness=False
        )
        features = pl.exclude("row", "id", "time", "expires")
        current = pl.when(pl.col("time") <= pl.col("expires")).then(features)
        columns |= found.sort("row").select(current).to_dict()
    return columns
