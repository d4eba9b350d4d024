"""A company's own Feast repository, made and filled by Feast itself."""

from datetime import UTC, datetime, timedelta

import polars as pl
import yaml


class Company:
    def __init__(self, repo, **config):
        self.repo = repo
        repo.mkdir(parents=True, exist_ok=True)
        self.configure(**config)

    def configure(self, **config):
        defaults = {
            "project": "company",
            "provider": "local",
            "registry": "registry.db",
            "online_store": {"type": "sqlite", "path": "online.db"},
            "entity_key_serialization_version": 3,
        }
        (self.repo / "feature_store.yaml").write_text(yaml.safe_dump(defaults | config))

    @property
    def store(self):
        from feast import FeatureStore

        return FeatureStore(str(self.repo))

    def add(self, name, rows, *, ttl=timedelta(0), field_mapping=None, online=True):
        """Register a view of rows with a key, `at`, perhaps `created`, and features."""
        from feast import Entity, FeatureView, Field, FileSource

        rows.write_parquet(self.repo / f"{name}.parquet")
        rows = rows.rename(field_mapping or {})
        key = rows.columns[0]
        entity = Entity(
            name=key, join_keys=[key], value_type=_feast_type(rows.schema[key]).to_value_type()
        )
        columns = rows.drop("at", "created", strict=False).schema.items()
        view = FeatureView(
            name=name,
            entities=[entity],
            schema=[Field(name=column, dtype=_feast_type(dtype)) for column, dtype in columns],
            source=FileSource(
                name=name,
                path=f"{name}.parquet",
                timestamp_field="at",
                created_timestamp_column="created" if "created" in rows else None,
                field_mapping=field_mapping,
            ),
            ttl=ttl,
            online=online,
        )
        self.store.apply([entity, view])
        return view

    def materialize(self):
        self.store.materialize(datetime(2000, 1, 1, tzinfo=UTC), datetime.now(UTC))

    def push(self, name, **row):
        self.store.write_to_online_store(name, pl.DataFrame([row]).to_pandas())

    def files(self):
        return {path.name: path.read_bytes() for path in self.repo.iterdir()}


def _feast_type(dtype):
    from feast import types

    if isinstance(dtype, pl.List):
        return types.Array(_feast_type(dtype.inner))
    return getattr(types, {pl.Boolean: "Bool", pl.Binary: "Bytes"}.get(dtype, str(dtype)))
