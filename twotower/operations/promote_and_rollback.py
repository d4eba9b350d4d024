"""Promotion and rollback by a person."""

from collections.abc import Callable

from twotower.pipeline.champion_vectors import publish_champion
from twotower_core.errors import InputError, TwotowerError
from twotower_core.release import Release
from twotower_features.lookup.users import UserStore
from twotower_features.online.database import StoreDownError
from twotower_serving.index.folders import snapshots_of
from twotower_serving.index.index import Index, ensure_index
from twotower_serving.index.snapshots import covers, make_current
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
        for newest in snapshots_of(spec, settings, champion)[:1]:
            make_current(spec, settings, newest)
    if not _has_fresh_data(registry, version, release):
        refresh(version)
    return ensure_index(spec, settings, version, release)


def _has_fresh_data(registry: Registry, version: str, release: Release) -> bool:
    """Whether the newest catalogue and the features are stored under a release's signature."""
    spec, settings = registry.spec, registry.settings
    newest = snapshots_of(spec, settings, version)
    if not (newest and covers(spec, settings, newest[0], release.signature)):
        return False
    try:
        return UserStore(spec, settings).serves(release.signature)
    except StoreDownError:  # An outage must not stand in the way of a rollback.
        return True


def _finish(registry: Registry, index: Index) -> str:
    version = index.version
    make_current(registry.spec, registry.settings, index.snapshot.name)
    try:
        publish_champion(
            registry, lambda each: index.release if each == version else registry.load(each)
        )
    except TwotowerError as error:
        raise TwotowerError(
            f"Version {version} is the champion, but its vectors are not published. {error} "
            "Run the command again."
        ) from error
    with promotions(registry) as history:
        history.finish(version)
    return version
