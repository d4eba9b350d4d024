"""The Feast repository: a folder in the home that leads Feast to the stores and the registry.

Its data is in the storage, so any home can make it again from the settings.
"""

import json
from pathlib import Path
from typing import Any

import yaml

from twotower_core.errors import InputError
from twotower_core.runtime.files import atomic, write_text
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec

OWNER = "twotower"  # Of our objects in the registry.
CONFIG, REGISTRY = "feature_store.yaml", "registry.db"

# `feast apply` deletes every view, with its data, that no Python file in the repository declares.
_DECLARATIONS = f'''"""Written by twotower. Put definitions of your own in other files."""

from pathlib import Path

from feast import FeatureStore

_store = FeatureStore(str(Path(__file__).parent))
_registered = [*_store.list_entities(), *_store.list_feature_views()]
globals().update({{each.name: each for each in _registered if each.owner == "{OWNER}"}})
'''


def repo_storage(spec: Spec, settings: Settings) -> Storage:
    """The repository's durable files. With no storage set, they are in its folder."""
    return settings.storage("features", spec.slug)


def address_in_repo(spec: Spec, settings: Settings, name: str) -> str:
    """How Feast finds one of those files. In the home it is relative, so that a home can move."""
    return repo_storage(spec, settings).locate(name) if settings.storage_uri else name


def write_repository(spec: Spec, settings: Settings) -> Path:
    """Make the folder lead to the services of these settings, and return it."""
    repo = settings.folder("features", spec.slug)
    write_text(repo / "twotower_views.py", _DECLARATIONS)
    with atomic(repo / CONFIG) as draft:
        draft.touch(mode=0o600)  # The addresses in it may hold passwords.
        content = yaml.safe_dump(feast_config(spec, settings), sort_keys=False)
        draft.write_text(content, encoding="utf-8")
    return repo


def feast_config(spec: Spec, settings: Settings) -> dict[str, Any]:
    """The content of `feature_store.yaml`."""
    registry: Any = address_in_repo(spec, settings, REGISTRY)
    if url := settings.feast_registry:
        scheme, _, rest = url.partition("://")
        driver = "postgresql+psycopg" if scheme in ("postgres", "postgresql") else scheme
        # Feast expands `$NAME` anywhere in the file.
        registry = {"registry_type": "sql", "path": f"{driver}://{rest.replace('$', '%24')}"}
    online = {"type": "sqlite", "path": "online.db"}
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
    from redis.connection import parse_url

    try:
        options = dict(parse_url(url))
    except ValueError:
        raise InputError("TWOTOWER_REDIS_URL is not a Redis address.") from None
    address = f"{options.pop('host', 'localhost')}:{options.pop('port', 6379)}"
    if url.startswith("rediss:"):
        options["ssl"] = True
    if "path" in options:
        options["unix_socket_path"] = options.pop("path")
    escapes = {ord(sign): f"\\u{ord(sign):04x}" for sign in ",$"}
    plain = {name: value for name, value in options.items() if isinstance(value, str | int | float)}
    pairs = (f"{name}={json.dumps(value).translate(escapes)}" for name, value in plain.items())
    return ",".join([address, *pairs])
