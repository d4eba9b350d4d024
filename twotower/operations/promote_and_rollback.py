"""Promotion and rollback by a person."""

from collections.abc import Callable

from twotower.pipeline.champion_vectors import publish_champion
from twotower.pipeline.shard_execution import event_store
from twotower.pipeline.tables_by_signature import has_fresh_data
from twotower_core.errors import InputError, TwotowerError
from twotower_features.store.market import StoredMarket
from twotower_serving.index.building import build_index
from twotower_serving.index.folders import follow_champion
from twotower_serving.index.index import Index
from twotower_serving.index.snapshots import make_current
from twotower_serving.registry.promotion_history import promotions
from twotower_serving.registry.versions import CHAMPION, Registry

# Reads the tables for a version, and stores its features and its catalogue.
Refresh = Callable[[str], object]


def promote(registry: Registry, version: str, refresh: Refresh) -> str:
    """Make a version the champion, and publish its vectors."""
    index = _prepare(registry, version, refresh)
    with promotions(registry) as history:
        history.move(version, "promote")
    return _finish(registry, index)


def rollback(registry: Registry, refresh: Refresh) -> str:
    """Go back to the previous champion. After an interrupted rollback, only finish that."""
    with promotions(registry) as history:
        resumed = history.unfinished_rollback
        version = resumed or history.previous
    if version is None:
        raise InputError(f"`{registry.spec.name}` has no earlier champion to go back to.")
    index = _prepare(registry, version, refresh)
    if not resumed:
        with promotions(registry) as history:
            if history.previous != version:
                raise TwotowerError(
                    "Someone else has just moved the champion. See `twotower status`."
                )
            history.move(version, "rollback")
    return _finish(registry, index)


def _prepare(registry: Registry, version: str, refresh: Refresh) -> Index:
    """The version's index. The alias moves later, so a failure here changes nothing."""
    spec, settings = registry.spec, registry.settings
    release = registry.load(version)
    if champion := registry.resolve(CHAMPION):  # Its catalogue stays, even if no server saw it.
        follow_champion(spec, settings, champion)
    if not has_fresh_data(spec, settings, version, release.signature):
        refresh(version)
    store, own_spec = event_store(spec, settings), spec.under(release.signature)
    tables = store.committed.get(release.signature.tables_key)
    market = StoredMarket(own_spec, store.storage, tables) if tables else None
    return build_index(spec, settings, version, release, market=market)


def _finish(registry: Registry, index: Index) -> str:
    version = index.version
    make_current(registry.spec, registry.settings, index.snapshot.name)
    try:
        publish_champion(
            registry,
            event_store(registry.spec, registry.settings),
            lambda each: index.release if each == version else registry.load(each),
        )
    except TwotowerError as error:
        raise TwotowerError(
            f"Version {version} is the champion, but its vectors are not published. {error} "
            "Run the command again."
        ) from error
    with promotions(registry) as history:
        history.finish(version)
    return version
