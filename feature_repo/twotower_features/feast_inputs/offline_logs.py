"""A feature view's past, read from Feast's offline store as a log to join on.

`get_historical_features` would let in a value stamped at the very time, and its work grows with the
product of an entity's times and rows.
"""

import dask.dataframe as dd
import polars as pl
import pyarrow as pa
from feast import FeatureStore, FileSource
from feast.data_format import DeltaFormat
from feast.data_source import DataSource
from feast.errors import FeastJoinKeysDuringMaterialization
from feast.infra.offline_stores.dask import DaskOfflineStore
from feast.infra.offline_stores.offline_utils import get_offline_store_from_config

from twotower_core.data.clock import to_datetime
from twotower_core.data.feature_log import FeatureLog, feature_log
from twotower_core.errors import InputError
from twotower_features.feast_inputs.outages import reaching
from twotower_features.feast_inputs.requested_views import RequestedView


def read_log(
    store: FeatureStore, view: RequestedView, ids: pl.Series, first: int, last: int, where: str
) -> FeatureLog:
    """The log of some ids in a view, complete for any time from `first` to `last`."""
    source = view.definition.batch_source
    assert source
    original = {name: column for column, name in source.field_mapping.items()}
    wanted = [view.key, source.timestamp_field, source.created_timestamp_column]
    wanted += [feature.name for feature in view.features]
    key, stamped, created, *names = columns = [original.get(name, name) for name in wanted]
    first = max(first - view.ttl, 0) if view.ttl else 0
    it = f"`{where}`: the source of the view `{view.definition.name}`"

    with reaching("offline store", where):
        try:
            table = _source_rows(store, source, columns, first, last)
        except KeyError, FeastJoinKeysDuringMaterialization:
            needed = "`, `".join(filter(None, columns))
            raise InputError(
                f"{it} lacks one of `{needed}`. Correct the view or its source."
            ) from None
    try:
        rows = pl.DataFrame(table).with_columns(pl.col(key).cast(view.key_dtype).cast(pl.String))
        stamp = pl.col(stamped).dt.epoch("us")
        rows = rows.filter(pl.col(key).is_in(ids.implode()), stamp.is_between(first, last))
        typed = rows.select(
            *(each.normalized(rows[name]) for each, name in zip(view.features, names, strict=True)),
            id=key,
            stamped=stamp,
            created=pl.col(created).dt.epoch("us") if created else pl.lit(None, pl.Int64),
        )
    except pl.exceptions.PolarsError, ValueError:  # Its message may quote a user's id.
        found = ", ".join(f"`{field.name}` as {field.type}" for field in table.schema)
        raise InputError(
            f"{it} has {found}, which do not fit the types that the view declares. "
            "Correct one or the other."
        ) from None
    return feature_log(typed, view.ttl)


def _source_rows(
    store: FeatureStore, source: DataSource, columns: list[str], first: int, last: int
) -> pa.Table:
    """At least the rows stamped in a span. `columns` are the key, both times and the features."""
    offline = get_offline_store_from_config(store.config.offline_store)
    if (
        type(offline) is DaskOfflineStore
        and isinstance(source, FileSource)
        and not isinstance(source.file_format, DeltaFormat)
        and (path := store.repo_path / source.path).exists()
    ):
        # Feast's file store makes this call too, and then spends many times as long on hashing.
        rows = dd.read_parquet(path)[list(dict.fromkeys(filter(None, columns)))]
        return pa.Table.from_pandas(rows.compute(), preserve_index=False)
    key, stamped, created, *features = columns
    return offline.pull_all_from_table_or_query(
        config=store.config,
        data_source=source,
        join_key_columns=[key],
        feature_name_columns=features,
        timestamp_field=stamped,
        created_timestamp_column=created or None,
        start_date=to_datetime(first),
        end_date=to_datetime(last),
    ).to_arrow()
