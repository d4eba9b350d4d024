"""Moving a spec's durable files from the home to `TWOTOWER_STORAGE_URI`, once that is set.

Everything is copied before anything is deleted. A mark in the home lets an interrupted move go on,
and one in the storage keeps other homes' runs away until it has ended.
"""

import logging
from collections.abc import Mapping
from pathlib import Path

from twotower_core.errors import InputError, TwotowerError
from twotower_core.runtime.files import DRAFT_PREFIX, remove
from twotower_core.runtime.locks import lock
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec

_MOVING = "moving"

_Patterns = Mapping[str, tuple[str, ...]]  # For each folder of the home, below `FOLDER/NAME`.

# If the storage has one of these too, either might be the one to keep.
_UNMERGEABLE: _Patterns = {
    "state": ("promotions.json", "profile*.json", "gx"),
    "features": ("offline", "expiry", "embeddings"),
}
_OTHERS: _Patterns = {
    "state": ("kept.json", "set-aside.csv", "feast-repo-*"),
    "features": ("erased", "registry.db", "registered.txt"),
    "served": ("[0-9]*",),
    "runs": ("*/record.json",),
}

_log = logging.getLogger(__name__)


def move_to_storage(spec: Spec, settings: Settings) -> None:
    """Move what the home has, if there is a storage. With nothing to move, that is not asked."""
    home, storage = settings.home, Storage(settings.storage_uri or str(settings.home))
    if storage.path and storage.path.resolve() == home.resolve():
        return
    mark = home / "state" / spec.slug / _MOVING

    def is_due() -> bool:
        return mark.exists() or bool(_matches(spec, home, _UNMERGEABLE, _OTHERS))

    if is_due():
        with lock(settings.folder("state", spec.slug) / "move.lock"):
            if is_due():
                _move(spec, settings, mark)


def refuse_while_moving(spec: Spec, settings: Settings) -> None:
    if (state := settings.state(spec)).exists(_MOVING):
        raise TwotowerError(
            "Another home is moving its files to the storage. If that was interrupted, run "
            f"`twotower status` there. If that home is gone, delete {state.locate(_MOVING)}."
        )


def _move(spec: Spec, settings: Settings, mark: Path) -> None:
    from twotower_features.definitions import register
    from twotower_features.store.store import MANIFEST

    home, storage = settings.home, settings.storage()
    if not mark.exists():
        if both := [name for name in _matches(spec, home, _UNMERGEABLE) if storage.exists(name)]:
            raise InputError(
                f"Both the home {home} and the storage {storage.locate()} have {', '.join(both)}, "
                "and only the storage's would be read. Nothing was changed. Take each out of the "
                "place whose copy you do not want, and run again."
            )
        mark.touch()
    _log.warning("Moving the files of `%s` from %s to %s.", spec.name, home, storage.locate())
    settings.state(spec).write(_MOVING, b"")
    moved = _matches(spec, home, _UNMERGEABLE, _OTHERS)
    has_events = storage.exists(f"events/{spec.slug}/{MANIFEST}")  # Then the home's are stale.
    events = [] if has_events else _matches(spec, home, {"events": ("[0-9]*", MANIFEST)})
    for name in [*moved, *events]:
        for file in filter(Path.is_file, (home / name, *(home / name).rglob("*"))):
            if not file.name.startswith(DRAFT_PREFIX):
                storage.put_file(file.relative_to(home).as_posix(), file)
    _copy_what_is_served(spec, home, storage)
    if _matches(spec, home, {"features": ("offline", "registry.db")}):
        register(spec, settings)  # The views' sources have moved.
    for name in [*moved, f"events/{spec.slug}", *_matches(spec, home, {"runs": ("*/work",)})]:
        remove(home / name)
    settings.state(spec).remove([_MOVING])
    mark.unlink()


def _copy_what_is_served(spec: Spec, home: Path, storage: Storage) -> None:
    """Copy the snapshots and the indexes, which stay in the home as its cache."""
    if storage.exists(f"snapshots/{spec.slug}/current"):
        return
    current = _matches(spec, home, {"snapshots": ("current",)})
    folders, files = _matches(spec, home, {"snapshots": ("[0-9]*",)}), []
    for mark in _matches(spec, home, {"indexes": ("v*/complete",)}):
        index = Path(mark).parent
        folders.append(f"{index}/vectors")
        files += [*(f"{index}/{each.name}" for each in (home / index).glob("*.npz")), mark]
    for name in folders:
        (storage / name).put_folder(home / name)
    for name in [*files, *current]:
        storage.put_file(name, home / name)


def _matches(spec: Spec, home: Path, *patterns: _Patterns) -> list[str]:
    """The paths from the home of the files and folders that match."""
    pairs = ((top, each) for some in patterns for top, own in some.items() for each in own)
    found = (sorted((home / top / spec.slug).glob(each)) for top, each in pairs)
    return [path.relative_to(home).as_posix() for paths in found for path in paths]
