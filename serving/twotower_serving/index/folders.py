"""Which indexes a home has, and which snapshot a version is served with. It takes no PyTorch."""

from pathlib import Path

from twotower_core.errors import TwotowerError
from twotower_core.runtime.locks import is_free
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_serving.index import snapshots

COMPLETE, IN_USE = "complete", "in-use.lock"


def snapshots_of(spec: Spec, settings: Settings, version: str) -> list[str]:
    """The current snapshot and the last that a version was indexed with, the newer first."""
    names = (
        newest_complete(index_root(spec, settings), version),
        snapshots.current_name(spec, settings),
    )
    return sorted(filter(None, names), reverse=True)


def snapshot_for(spec: Spec, settings: Settings, version: str, signature: Signature) -> str:
    """The snapshot to serve a version with: the newest that has the catalogue as it reads it."""
    for name in snapshots_of(spec, settings, version):
        if snapshots.covers(spec, settings, name, signature):
            return name
    raise TwotowerError(
        f"{settings.home} has no catalogue for version {version} of `{spec.name}`. "
        "Run `twotower refresh`."
    )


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
