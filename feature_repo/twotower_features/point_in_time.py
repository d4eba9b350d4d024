"""The offline store named in `feature_store.yaml`: Feast's file store, with an as-of join.

Feast's own join pairs each label with every snapshot of its entity, drops repeated labels, and on
a source of several files can fail when a label has no row. Lookups that involve anyone else's
views, and everything but lookups, are still Feast's.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import polars as pl
import pyarrow as pa
from feast import FeatureView, FileSource, RepoConfig
from feast.infra.offline_stores.dask import (
    DaskOfflineStore,
    DaskOfflineStoreConfig,
    DaskRetrievalJob,
)
from feast.utils import _get_requested_feature_views_to_features_dict as requested_features

from twotower_core.data.dataset import TIME
from twotower_core.runtime.storage import Storage
from twotower_features.offline import OfflineTable
from twotower_features.repository import OWNER
from twotower_features.views import EVENT_TIME, View


class SnapshotOfflineStoreConfig(DaskOfflineStoreConfig):
    type: Any = "twotower_features.point_in_time.SnapshotOfflineStore"


class SnapshotOfflineStore(DaskOfflineStore):
    @staticmethod
    def get_historical_features(
        config: RepoConfig,
        feature_views: list[FeatureView],
        feature_refs: list[str],
        entity_df: Any,
        *arguments: Any,
        **options: Any,
    ) -> Any:
        stock = DaskOfflineStore.get_historical_features(
            config, feature_views, feature_refs, entity_df, *arguments, **options
        )
        ours = all(view.owner == OWNER for view in feature_views)
        labelled = isinstance(entity_df, pd.DataFrame) and EVENT_TIME in entity_df
        if not (ours and labelled) or options.get("filter_by_created_timestamp"):
            return stock
        wanted, _ = requested_features(feature_refs, feature_views, stock.on_demand_feature_views)
        repo, prefixed = Path(config.repo_path or ""), stock.full_feature_names
        return _Job(
            lambda: _join(repo, entity_df, wanted, prefixed),
            prefixed,
            str(repo),
            stock.on_demand_feature_views,
            stock.metadata,
        )


class _Job(DaskRetrievalJob):
    def _to_arrow_internal(self, timeout: int | None = None) -> pa.Table:
        return self.evaluation_function()

    def _to_df_internal(self, timeout: int | None = None) -> pd.DataFrame:
        return self._to_arrow_internal().to_pandas()


def _join(
    repo: Path, labels: pd.DataFrame, wanted: Mapping[FeatureView, list[str]], prefixed: bool
) -> pa.Table:
    """The labels in their own order, with the features beside them."""
    labels = labels.assign(**{EVENT_TIME: pd.to_datetime(labels[EVENT_TIME], utc=True)})
    joined = pa.Table.from_pandas(labels, preserve_index=False)
    times = pl.Series(joined[EVENT_TIME]).cast(TIME)
    for view, features in wanted.items():
        (key,) = view.join_keys
        ids = pl.Series(joined[view.projection.join_key_map.get(key, key)]).cast(pl.String)
        assert isinstance(view.batch_source, FileSource)
        folder = Storage(FileSource.get_uri_for_file_path(repo, view.batch_source.path))
        table = OfflineTable(folder, View(view.name, key, view.description, {}))
        found = table.as_of(ids, times, features)
        prefix = f"{view.projection.name_to_use()}__" if prefixed else ""
        for name in features:
            joined = joined.append_column(prefix + name, found[name].to_arrow())
    return joined
