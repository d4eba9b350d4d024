"""Promotion and rollback by a person."""

from twotower_core.errors import InputError, TwotowerError
from twotower_serving.index.index import Index, ensure_index, snapshot_for
from twotower_serving.index.snapshots import Snapshot, make_current
from twotower_serving.registry.promotions import promotions
from twotower_serving.registry.versions import CHAMPION, Registry


def promote(registry: Registry, version: str) -> str:
    index = _prepare(registry, version)
    with promotions(registry) as history:
        history.move(version, "promote")
    make_current(registry.spec, registry.settings, index.snapshot)
    return version


def rollback(registry: Registry) -> str:
    with promotions(registry) as history:
        version = history.previous
    if version is None:
        raise InputError(f"`{registry.spec.name}` has no earlier champion to go back to.")
    _prepare(registry, version)
    with promotions(registry) as history:
        if history.previous != version:
            raise TwotowerError("Someone else has just moved the champion. See `twotower status`.")
        history.move(version, "rollback")
    return version


def _prepare(registry: Registry, version: str) -> Index:
    """The alias moves last, so a release that cannot be opened or indexed changes nothing."""
    spec, settings = registry.spec, registry.settings
    release = registry.load(version)
    if champion := registry.resolve(CHAMPION):  # Its catalogue stays, even if no server saw it.
        live = Snapshot.open(spec, settings, snapshot_for(spec, settings, champion))
        make_current(spec, settings, live)
    return ensure_index(spec, settings, version, release)
