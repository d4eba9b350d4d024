"""The Feast repository: its `feature_store.yaml`, and the views in its registry."""

import hashlib
import json
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import polars as pl
import yaml
from google.protobuf.message import DecodeError

from twotower_core.errors import TwotowerError
from twotower_core.runtime.files import atomic, write_text
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.online import sqlite
from twotower_features.views import (
    CREATED_TIME,
    EVENT_TIME,
    OWNER,
    View,
    all_views,
    offline_path,
    repo_folder,
)

_REGISTRY = "registry.db"

# `feast apply` deletes every view, with its data, that no Python file in the repository declares.
_DECLARATIONS = f'''"""Written by twotower. Put definitions of your own in other files."""

from pathlib import Path

from feast import FeatureStore

_store = FeatureStore(str(Path(__file__).parent))
_registered = [*_store.list_entities(), *_store.list_feature_views()]
globals().update({{each.name: each for each in _registered if each.owner == "{OWNER}"}})
'''


def register(spec: Spec, settings: Settings) -> None:
    """Make the repository describe this spec. Call it under the repository's lock.

    Views that other people added to the registry are left alone.
    """
    repo, config = repo_folder(spec, settings), _config(spec, settings)
    with atomic(repo / "feature_store.yaml") as draft:
        draft.touch(mode=0o600)  # The addresses in it may hold passwords.
        draft.write_text(yaml.safe_dump(config, sort_keys=False), encoding="utf-8")
    write_text(repo / "twotower_views.py", _DECLARATIONS)

    views, registry, receipt = all_views(spec), repo / _REGISTRY, repo / "registered.txt"
    if settings.feast_registry:
        _apply_to_server(views, repo, config)
    elif not (registry.exists() and _read(receipt) == _fingerprint(views, registry)):
        _apply_to_file(views, registry, config)
        write_text(receipt, _fingerprint(views, registry))


def _config(spec: Spec, settings: Settings) -> dict[str, Any]:
    registry: Any = _REGISTRY
    if url := settings.feast_registry:
        scheme, _, rest = url.partition("://")
        driver = "postgresql+psycopg" if scheme in ("postgres", "postgresql") else scheme
        # Feast expands `$NAME` anywhere in the file.
        registry = {"registry_type": "sql", "path": f"{driver}://{rest.replace('$', '%24')}"}
    online = {"type": "sqlite", "path": sqlite.FILE}
    if settings.redis_url:
        online = {"type": "redis", "connection_string": _connection_string(settings.redis_url)}
    return {
        "project": spec.slug,
        "provider": "local",
        "registry": registry,
        "online_store": online,
        "offline_store": {"type": "twotower_features.point_in_time.SnapshotOfflineStore"},
        "entity_key_serialization_version": 3,
    }


def _connection_string(url: str) -> str:
    """Feast's spelling of a Redis address: `host:port`, then options with JSON values."""
    from twotower_features.online.redis import connection_pool

    options = dict(connection_pool(url).connection_kwargs)
    address = f"{options.pop('host', 'localhost')}:{options.pop('port', 6379)}"
    if url.startswith("rediss:"):
        options["ssl"] = True
    if "path" in options:
        options["unix_socket_path"] = options.pop("path")
    escapes = {ord(sign): f"\\u{ord(sign):04x}" for sign in ",$"}
    plain = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
    pairs = (f"{name}={json.dumps(value).translate(escapes)}" for name, value in plain.items())
    return ",".join([address, *pairs])


def _read(receipt: Path) -> str | None:
    return receipt.read_text(encoding="utf-8") if receipt.exists() else None


def _fingerprint(views: list[View], registry: Path) -> str:
    """A digest of what is registered. While it holds, an update need not import Feast."""
    return hashlib.sha256(repr(views).encode() + registry.read_bytes()).hexdigest()


def _apply_to_file(views: list[View], registry: Path, config: dict[str, Any]) -> None:
    """Register the views in a copy, as Feast overwrites in place. A damaged file starts afresh."""
    from feast.protos.feast.core.Registry_pb2 import Registry

    with atomic(registry) as draft:
        with suppress(FileNotFoundError, DecodeError):
            draft.write_bytes(Registry.FromString(registry.read_bytes()).SerializeToString())
        _apply(views, registry.parent, config | {"registry": str(draft)})


def _apply_to_server(views: list[View], repo: Path, config: dict[str, Any]) -> None:
    from sqlalchemy.exc import SQLAlchemyError

    try:
        _apply(views, repo, config)
    except SQLAlchemyError as error:
        reason = str(error).splitlines()[0]
        raise TwotowerError(f"Cannot use TWOTOWER_FEAST_REGISTRY: {reason}") from None


def _apply(views: list[View], repo: Path, config: dict[str, Any]) -> None:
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
            path=offline_path(view).as_posix(),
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
