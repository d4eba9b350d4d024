"""Where a run works on its shards."""

from dataclasses import replace

from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.store.store import EventStore


def event_store(spec: Spec, settings: Settings, *, local: bool = False) -> EventStore:
    """The spec's store. Its shards go to the cluster if there is one, unless the run is `local`."""
    store = EventStore.of(spec, settings)
    if local or not (settings.ray_address and settings.storage_uri):
        return store
    from twotower_training.ray.tasks import RayExecutor

    return replace(store, executor=RayExecutor(settings.ray_address, store.scratch))
