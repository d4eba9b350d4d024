"""Dropping the indexes that nobody needs any more, and a home's copies of them."""

import time
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path

from twotower_core.runtime.files import remove
from twotower_core.runtime.locks import is_free, try_lock
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.locks import try_hold
from twotower_serving.index import folders, snapshots
from twotower_serving.index.folders import COMPLETE, IN_USE, RETIRED, snapshot_of, version_of

GRACE_SECONDS = 600  # For replicas to leave an index. Loading another can take them minutes.


def prune_indexes(spec: Spec, settings: Settings, keep_versions: Collection[str]) -> None:
    """Delete indexes and snapshots, except each kept version's newest and those in use.

    Replicas with homes of their own cannot be seen. So with a storage an index is first marked as
    retired, and a run that finds the mark `GRACE_SECONDS` old drops it.
    """
    stored = folders.stored_indexes(spec, settings)
    files, due = stored.names(), []
    for name in stored.children():
        version = version_of(name)
        if version in keep_versions and snapshot_of(name) >= folders.newest_complete(
            files, version
        ):
            if f"{name}/{RETIRED}" in files:
                (stored / name).remove([RETIRED])
        elif not settings.storage_uri or _has_had_its_grace(stored / name):
            due.append(name)
    local = folders.local_indexes(spec, settings)
    if due := [name for name in due if not _is_in_use(local / name)]:
        _drop(spec, settings, due)
    snapshots.prune_snapshots(spec, settings, set(map(snapshot_of, stored.children())))
    prune_copies(spec, settings, keep_versions)


def prune_copies(spec: Spec, settings: Settings, keep_versions: Collection[str] = ()) -> None:
    """With a storage, delete the home's copies but for those in use and kept versions' newest."""
    if not settings.storage_uri:
        return
    root = folders.local_indexes(spec, settings)
    copies = sorted(root.glob("v*"))
    newest = {version_of(each.name): each for each in copies}
    for folder in set(copies) - {newest.get(version) for version in keep_versions}:
        if unused := try_lock(folder / IN_USE):
            with unused:
                remove(folder)
    snapshots.prune_copies(spec, settings, {snapshot_of(each.name) for each in root.glob("v*")})


def _has_had_its_grace(index: Storage) -> bool:
    """Whether an index was retired long enough ago. If it is not marked so, it is now."""
    if (mark := index.read_if_exists(RETIRED)) is None:
        index.write(RETIRED, str(time.time()).encode())
    return mark is not None and time.time() - float(mark) >= GRACE_SECONDS


def _is_in_use(folder: Path) -> bool:
    return folder.exists() and not is_free(folder / IN_USE)


def _drop(spec: Spec, settings: Settings, names: list[str]) -> None:
    """Drop indexes, but for any that is being built or has been opened meanwhile."""
    from twotower_serving.index.milvus.client import Milvus

    stored, local = folders.stored_indexes(spec, settings), folders.local_indexes(spec, settings)
    with Milvus.connect(settings) as milvus:
        for name in names:
            (local / name).mkdir(exist_ok=True)
            with ExitStack() as held:
                building = try_hold(spec, settings, folders.build_lock(version_of(name)))
                if held.enter_context(building) and (unused := try_lock(local / name / IN_USE)):
                    held.enter_context(unused)
                    (stored / name).remove([COMPLETE])
                    milvus.drop(folders.collection_of(spec, name))
                    (stored / name).clear()
