"""Our views in Feast's registry."""

import hashlib
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import polars as pl
from google.protobuf.message import DecodeError

from twotower_core.errors import TwotowerError
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.repository import (
    OWNER,
    REGISTRY,
    address_in_repo,
    feast_config,
    repo_storage,
    write_repository,
)
from twotower_features.views import CREATED_TIME, EVENT_TIME, OFFLINE, View, all_views

RECEIPT = "registered.txt"


def register(spec: Spec, settings: Settings) -> None:
    """Make the repository describe this spec. Call it under the repository's lock.

    Views that other people added to the registry are left alone.
    """
    repo, config = write_repository(spec, settings), feast_config(spec, settings)
    views, offline = all_views(spec), address_in_repo(spec, settings, OFFLINE)
    if settings.feast_registry:
        _apply_to_server(views, offline, repo, config)
        return
    storage = repo_storage(spec, settings)
    registry = storage.read_if_exists(REGISTRY) or b""
    if storage.read_if_exists(RECEIPT) != _fingerprint(views, offline, registry):
        registry = _applied_to_file(views, offline, registry, repo, config)
        storage.write(REGISTRY, registry)
        storage.write(RECEIPT, _fingerprint(views, offline, registry))


def _fingerprint(views: list[View], offline: str, registry: bytes) -> bytes:
    """A digest of what is registered. While it holds, an update need not import Feast."""
    return hashlib.sha256(repr((views, offline)).encode() + registry).hexdigest().encode()


def _applied_to_file(
    views: list[View], offline: str, registry: bytes, repo: Path, config: dict[str, Any]
) -> bytes:
    """A registry file with the views in it. A damaged one starts afresh."""
    from feast.protos.feast.core.Registry_pb2 import Registry

    with TemporaryDirectory(prefix="twotower-") as folder:
        draft = Path(folder, REGISTRY)
        if registry:
            with suppress(DecodeError):
                draft.write_bytes(Registry.FromString(registry).SerializeToString())
        _apply(views, offline, repo, config | {"registry": str(draft)})
        return draft.read_bytes()


def _apply_to_server(views: list[View], offline: str, repo: Path, config: dict[str, Any]) -> None:
    from sqlalchemy.exc import SQLAlchemyError

    try:
        _apply(views, offline, repo, config)
    except SQLAlchemyError as error:
        reason = str(error).splitlines()[0]
        raise TwotowerError(f"Cannot use TWOTOWER_FEAST_REGISTRY: {reason}") from None


def _apply(views: list[View], offline: str, repo: Path, config: dict[str, Any]) -> None:
    """Register the views. `FeatureStore.apply` would lock the online database."""
    from feast import Entity, FeatureStore, FeatureView, Field, FileSource, RepoConfig, ValueType

    store = FeatureStore(str(repo), RepoConfig(**config, repo_path=repo))
    registry, project = store.registry, store.project
    registered = {view.name for view in registry.list_feature_views(project)}
    for view in views:
        if not view.features:
            if view.name in registered:
                registry.delete_feature_view(view.name, project, commit=False)
                registry.delete_data_source(view.name, project, commit=False)
            continue
        entity = Entity(
            name=view.key.removesuffix("_id"),
            join_keys=[view.key],
            value_type=ValueType.STRING,
            owner=OWNER,
        )
        source = FileSource(
            name=view.name,
            path=f"{offline}/{view.name}",
            timestamp_field=EVENT_TIME,
            created_timestamp_column=CREATED_TIME,
        )
        columns = {view.key: pl.String(), **view.features}
        definition = FeatureView(
            name=view.name,
            description=view.description,
            owner=OWNER,
            entities=[entity],
            schema=[Field(name=name, dtype=_feast_type(dtype)) for name, dtype in columns.items()],
            source=source,
            ttl=timedelta(0),  # Never expires: a row is written only when it changes.
        )
        registry.apply_entity(entity, project, commit=False)
        registry.apply_data_source(source, project, commit=False)
        registry.apply_feature_view(definition, project, commit=False)
    registry.commit()


def _feast_type(dtype: Any) -> Any:
    from feast import types

    if isinstance(dtype, pl.List):
        return types.Array(_feast_type(dtype.inner))
    return {
        pl.String: types.String,
        pl.Int64: types.Int64,
        pl.Float32: types.Float32,
        pl.Float64: types.Float64,
        pl.Boolean: types.Bool,
    }[dtype.base_type()]
