"""Opening the company's Feast repository without writing to it or repeating its credentials."""

import os
import re
from pathlib import Path
from typing import Any

import yaml
from feast import FeatureStore, RepoConfig
from feast.base_feature_view import BaseFeatureView
from feast.infra.registry.base_registry import BaseRegistry
from feast.infra.registry.registry import Registry
from feast.infra.registry.sql import SqlRegistry
from pydantic import ValidationError
from sqlalchemy import make_url

from twotower_core.errors import InputError
from twotower_core.redaction import remember_address, remember_token
from twotower_features.feast_inputs.outages import reaching
from twotower_features.feast_inputs.repos import CONFIG

_SECRET_KEY = re.compile("(?i)passw|pwd|secret|token|credential|key$|key_content")
_REGISTRY_TYPES = {"file", "sql", "remote"}


def open_store(repo: Path, where: str) -> FeatureStore:
    """The repository's client, which has connected to nothing yet. `where` is the spec's key."""
    file = repo / CONFIG
    if not file.is_file():
        raise InputError(
            f"`{where}.repo`: there is no {file}. Give the folder of your Feast repository, "
            "relative to the spec."
        )
    try:
        content = yaml.safe_load(os.path.expandvars(file.read_text(encoding="utf-8")))
        _remember_credentials(content)
        config = RepoConfig(**content | {"repo_path": repo})
        _ = config.registry, config.online_store, config.offline_store  # Parsed on first use.
    except Exception as error:  # Its message may quote any line of the file.
        cause = type(error).__name__
        if isinstance(error, ValidationError):
            cause = f"see `{'.'.join(map(str, error.errors()[0]['loc']))}`"
        raise InputError(
            f"`{where}.repo`: Feast cannot use {file} ({cause}). For the details, run "
            f"`feast -c {repo} feature-views list` where twotower is installed."
        ) from None
    return FeatureStore(str(repo), config)


def registered_views(store: FeatureStore, where: str) -> dict[str, BaseFeatureView]:
    """The project's feature views of every type, by name."""
    with reaching("registry", where):
        views = _registry(store, where).list_all_feature_views(store.project, skip_udf=True)
    return {view.name: view for view in views}


def require_online_store(store: FeatureStore) -> None:
    """Raise if the online store is an SQLite file that is not there, which Feast would create."""
    online = store.config.online_store
    if online.type == "sqlite" and not (file := store.repo_path / online.path).exists():
        raise FileNotFoundError(file)


class _ReadOnlyRegistry(Registry):
    def commit(self) -> None:
        """Feast calls this on opening a registry that does not exist, to create it."""
        raise FileNotFoundError


class _ReadOnlySqlRegistry(SqlRegistry):
    """Without the two methods by which Feast adds a project's rows on opening a registry."""

    def _sync_feast_metadata_to_projects_table(self) -> None:
        pass

    def _maybe_init_project_metadata(self, project: str) -> None:
        pass


def _registry(store: FeatureStore, where: str) -> BaseRegistry:
    config = store.config.registry.model_copy(update={"cache_mode": "sync"})  # Starts no thread.
    if config.registry_type not in _REGISTRY_TYPES:
        raise InputError(
            f"`{where}.repo`: Feast writes to a registry of type `{config.registry_type}` on "
            "opening it. Serve it with `feast serve_registry`, and use `registry_type: remote`."
        )
    if config.registry_type == "remote":
        return store.registry
    try:
        if config.registry_type == "file":
            return _ReadOnlyRegistry(
                store.project, config, store.repo_path, store.config.auth_config
            )
        path = _sql_address(config.read_path or config.path, store.repo_path)
        update = {"path": path, "read_path": None, "schema_mode": "skip"}
        return _ReadOnlySqlRegistry(config.model_copy(update=update), store.project, None)
    except FileNotFoundError:
        raise InputError(
            f"`{where}.repo`: the registry does not exist. Run `feast apply` in {store.repo_path}."
        ) from None


def _sql_address(address: str, repo: Path) -> str:
    """A registry's address. An SQLite file must exist, and is relative to the repository."""
    url = make_url(address)
    if url.get_backend_name() != "sqlite":
        return address
    return str(url.set(database=str((repo / (url.database or "")).resolve(strict=True))))


def _remember_credentials(content: Any, key: str = "") -> None:
    if isinstance(content, dict):
        for name, value in content.items():
            _remember_credentials(value, str(name))
    elif isinstance(content, list):
        for value in content:
            _remember_credentials(value, key)
    elif _SECRET_KEY.search(key):
        remember_token(str(content))
    elif isinstance(content, str) and re.search("[@=]", content):
        for part in {content, *content.split(",")}:  # Redis's options are a list with commas.
            remember_address(part)
