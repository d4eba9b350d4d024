"""An index: one release applied to one snapshot, as stored arrays and as a Milvus collection.

It is immutable and named after both, so a query's vector never meets another model's items.
Opening one writes only to the home. `building.py` makes the rest, for the pipeline alone.
"""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np

from twotower_core.data.catalogue import Catalogue
from twotower_core.errors import TwotowerError
from twotower_core.model.score import ItemVectors
from twotower_core.release import Release
from twotower_core.runtime.files import atomic, remove
from twotower_core.runtime.locks import lock
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_serving.index import folders
from twotower_serving.index.cosine import Cosine
from twotower_serving.index.effort import exact_lists
from twotower_serving.index.folders import COMPLETE, IN_USE
from twotower_serving.index.lists import Lists
from twotower_serving.index.milvus.layout import Layout
from twotower_serving.index.snapshots import Snapshot

VECTORS, LISTS, NEIGHBOURS = "vectors", "lists.npz", "neighbours.npz"

_EMBEDDING = "build.lock"
_DAMAGE = (OSError, ValueError, EOFError)


@dataclass(frozen=True)
class Index:
    name: str  # Also the collection's.
    version: str
    release: Release
    snapshot: Snapshot
    items: ItemVectors  # Memory-mapped, so that workers share one copy.
    folder: Path  # In the home.
    storage: Storage
    settings: Settings

    @property
    def catalogue(self) -> Catalogue:
        return self.snapshot.catalogue

    @cached_property
    def cosine(self) -> Cosine:
        return Cosine(self.items, self.release.signature.model.dimensions)

    def hold(self) -> BinaryIO:
        """Keep runs with this home from pruning the index until the returned file is closed."""
        return lock(self.folder / IN_USE, shared=True)

    def layout(self) -> Layout | None:
        """How its lists lie in Milvus, or None until it is complete. Version 0.1 left it empty."""
        content = self.storage.read_if_exists(COMPLETE)
        return None if content is None else Layout.model_validate_json(content or "{}")

    def lists(self) -> Lists:
        """The lists of a complete index."""
        content = self.storage.read_if_exists(LISTS)
        return Lists.from_bytes(content) if content else exact_lists(self.catalogue, self.items)

    def neighbours(self) -> Lists | None:
        """The lists for finding similar items, if it has any."""
        content = self.storage.read_if_exists(NEIGHBOURS)
        return Lists.from_bytes(content) if content else None


def open_index(
    spec: Spec, settings: Settings, version: str, release: Release, snapshot: Snapshot | None = None
) -> Index:
    """A version's index of a snapshot: by default, of the one to serve it with.

    If the storage lacks its vectors, as after a promotion by hand, they are made in the home.
    """
    if snapshot is None:
        newest = folders.snapshot_for(spec, settings, version, release.signature)
        snapshot = Snapshot.open(spec, settings, newest, release.signature)
    name = f"v{version}_{snapshot.name}"
    folder = folders.local_indexes(spec, settings) / name
    storage = folders.stored_indexes(spec, settings) / name
    folder.mkdir(exist_ok=True)
    with lock(folder / IN_USE, shared=True), lock(folder / _EMBEDDING):
        items = _saved(storage / VECTORS, folder / VECTORS)
        if items is None:
            made = release.embed_items(snapshot.catalogue, snapshot.popularity)
            if not np.isfinite(made.vectors).all():
                raise TwotowerError(f"Release {version} gives item vectors that are not finite.")
            remove(folder / VECTORS)
            with atomic(folder / VECTORS) as draft:
                made.save(draft)
            items = ItemVectors.load(folder / VECTORS)
    collection = folders.collection_of(spec, name)
    return Index(collection, version, release, snapshot, items, folder, storage, settings)


def _saved(stored: Storage, local: Path) -> ItemVectors | None:
    """The home's vectors or else the stored ones; None if both are missing or damaged."""
    with suppress(*_DAMAGE):
        return ItemVectors.load(local)
    if stored.has_folder():
        with suppress(*_DAMAGE):
            return ItemVectors.load(stored.local_copy(local))
    return None
