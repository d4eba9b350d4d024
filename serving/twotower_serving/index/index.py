"""An index: one release applied to one snapshot, as arrays on disk and as a Milvus collection.

It is immutable and named after both, so a query's vector never meets another model's items.
Milvus is imported only where it is used: search from memory starts without it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from twotower_core.data.catalogue import Catalogue
from twotower_core.errors import TwotowerError
from twotower_core.model.score import ItemVectors
from twotower_core.release import Release
from twotower_core.runtime.files import atomic, remove
from twotower_core.runtime.locks import lock, try_lock
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_serving.index import snapshots
from twotower_serving.index.folders import (
    COMPLETE,
    IN_USE,
    index_root,
    newest_complete,
    snapshot_for,
    snapshot_of,
)
from twotower_serving.index.milvus.partitions import Partitions
from twotower_serving.index.snapshots import Snapshot

if TYPE_CHECKING:
    from twotower_serving.index.milvus.client import Milvus

_BUILDING, _LOADING = "build.lock", "milvus.lock"


@dataclass(frozen=True)
class Index:
    name: str  # Also the collection's.
    version: str
    release: Release
    snapshot: Snapshot
    items: ItemVectors  # Memory-mapped, so that workers share one copy.
    folder: Path
    settings: Settings

    @property
    def catalogue(self) -> Catalogue:
        return self.snapshot.catalogue

    def hold(self) -> BinaryIO:
        """Keep the index from being pruned until the returned file is closed."""
        return lock(self.folder / IN_USE, shared=True)

    def load_into(self, milvus: "Milvus", progress: Progress = unwatched) -> None:
        """Make the collection searchable, filling it first if this Milvus lacks it."""
        with lock(self.folder / _LOADING):
            if not milvus.has(self.name):
                partitions = Partitions.of(self.catalogue.cells)
                milvus.create(self.name, self.items.vectors, partitions, progress)
            milvus.load(self.name)

    def stored(self) -> int:
        """How many rows Milvus holds."""
        from twotower_serving.index.milvus.client import Milvus

        with Milvus.connect(self.settings) as milvus:
            return milvus.count(self.name) if milvus.has(self.name) else 0


def build_index(
    spec: Spec,
    settings: Settings,
    version: str,
    release: Release,
    snapshot: Snapshot,
    progress: Progress = unwatched,
) -> Index:
    """Build an index, or finish building it. Servers ignore it until it is complete."""
    from twotower_serving.index.milvus.client import Milvus

    index = _embed(spec, settings, version, release, snapshot)
    with index.hold(), Milvus.connect(settings) as milvus:
        index.load_into(milvus, progress)
        (index.folder / COMPLETE).touch()
    return index


def open_index(spec: Spec, settings: Settings, version: str, release: Release) -> Index:
    """The index to serve a version with, its arrays made if need be. Milvus is left alone."""
    name = snapshot_for(spec, settings, version, release.signature)
    snapshot = Snapshot.open(spec, settings, name, release.signature)
    return _embed(spec, settings, version, release, snapshot)


def ensure_index(spec: Spec, settings: Settings, version: str, release: Release) -> Index:
    """The index to serve a version with, complete."""
    snapshot = open_index(spec, settings, version, release).snapshot
    return build_index(spec, settings, version, release, snapshot)


def prune_indexes(spec: Spec, settings: Settings, keep_versions: Collection[str]) -> None:
    """Delete indexes and snapshots, except those in use and each kept version's newest."""
    from twotower_serving.index.milvus.client import Milvus

    root = index_root(spec, settings)
    stale = set(root.glob("v*"))
    for version in keep_versions:
        newest = newest_complete(root, version)
        stale -= {folder for folder in root.glob(f"v{version}_*") if snapshot_of(folder) >= newest}
    if stale:
        with Milvus.connect(settings) as milvus:
            for folder in stale:
                if unused := try_lock(folder / IN_USE):
                    with unused:
                        (folder / COMPLETE).unlink(missing_ok=True)
                        milvus.drop(_collection(spec, folder))
                        remove(folder)
    snapshots.prune_snapshots(spec, settings, set(map(snapshot_of, root.glob("v*"))))


def _embed(
    spec: Spec, settings: Settings, version: str, release: Release, snapshot: Snapshot
) -> Index:
    folder = index_root(spec, settings) / f"v{version}_{snapshot.name}"
    folder.mkdir(exist_ok=True)
    with lock(folder / _BUILDING):
        items = _saved(folder / "vectors")
        if items is None:
            made = release.embed_items(snapshot.catalogue, snapshot.popularity)
            if not np.isfinite(made.vectors).all():
                raise TwotowerError(f"Release {version} gives item vectors that are not finite.")
            with atomic(folder / "vectors") as draft:
                made.save(draft)
            items = ItemVectors.load(folder / "vectors")
    return Index(_collection(spec, folder), version, release, snapshot, items, folder, settings)


def _saved(folder: Path) -> ItemVectors | None:
    """The vectors in a folder, or None. They can be made again, so damaged ones are deleted."""
    try:
        return ItemVectors.load(folder)
    except (OSError, ValueError, EOFError):
        remove(folder)
        return None


def _collection(spec: Spec, folder: Path) -> str:
    return f"{spec.slug}_{folder.name}"
