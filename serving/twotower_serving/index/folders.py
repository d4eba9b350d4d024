"""Which indexes a home has, and which snapshot a version is served with. It takes no PyTorch."""

from pathlib import Path

from twotower_core.errors import TwotowerError
from twotower_core.runtime.locks import is_free
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_serving.index import snapshots

COMPLETE, IN_USE = "complete", "in-use.lock"


def newest_snapshot(spec: Spec, settings: Settings, version: str) -> str:
    """The newer of the current snapshot and a version's own; empty if there is neither."""
    own = newest_complete(index_root(spec, settings), version)
    return max(own, snapshots.current_name(spec, settings) or "")


def snapshot_for(spec: Spec, settings: Settings, version: str, signature: Signature) -> str:
    """The snapshot to serve a version with. Never an older one, which may offer closed items."""
    name = newest_snapshot(spec, settings, version)
    if not snapshots.covers(spec, settings, name, signature):
        raise TwotowerError(
            f"{settings.home} has no current catalogue for version {version} of `{spec.name}`. "
            "Run `twotower refresh`."
        )
    return name


def is_served(spec: Spec, settings: Settings, version: str) -> bool:
    """Whether some process has an index of the version open."""
    return not all(map(is_free, index_root(spec, settings).glob(f"v{version}_*/{IN_USE}")))


def index_root(spec: Spec, settings: Settings) -> Path:
    """The folder in which each index is `v<version>_<snapshot>`."""
    return settings.folder("indexes", spec.slug)


def snapshot_of(folder: Path) -> str:
    return folder.name.partition("_")[2]


def newest_complete(root: Path, version: str) -> str:
    """The snapshot of a version's newest complete index; empty if it has none."""
    marks = root.glob(f"v{version}_*/{COMPLETE}")
    return max((snapshot_of(mark.parent) for mark in marks), default="")
