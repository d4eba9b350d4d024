"""Which indexes are stored, and which snapshot a version is served with. It takes no PyTorch.

Each is a folder `v<version>_<snapshot>` in the storage, and another in each home that has opened
it. Without `TWOTOWER_STORAGE_URI` the two are one.
"""

from collections.abc import Iterable
from pathlib import Path

from twotower_core.errors import TwotowerError
from twotower_core.runtime.locks import is_free
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_serving.index import snapshots

COMPLETE, RETIRED, IN_USE = "complete", "retired", "in-use.lock"


def newest_snapshot(spec: Spec, settings: Settings, version: str) -> str:
    """The newer of the current snapshot and a version's own; empty if there is neither."""
    own = newest_complete(stored_indexes(spec, settings).names(), version)
    return max(own, snapshots.current_name(spec, settings) or "")


def snapshot_for(spec: Spec, settings: Settings, version: str, signature: Signature) -> str:
    """The snapshot to serve a version with. Never an older one, which may offer closed items."""
    name = newest_snapshot(spec, settings, version)
    if not snapshots.covers(spec, settings, name, signature):
        where = "TWOTOWER_STORAGE_URI" if settings.storage_uri else settings.home
        raise TwotowerError(
            f"{where} has no current catalogue for version {version} of `{spec.name}`. "
            "Run `twotower refresh`."
        )
    return name


def follow_champion(spec: Spec, settings: Settings, version: str) -> None:
    """Make the champion's snapshot the current one, so that a rollback keeps its catalogue."""
    snapshots.make_current(spec, settings, newest_snapshot(spec, settings, version))


def is_served(spec: Spec, settings: Settings, version: str) -> bool:
    """Whether some process with this home has an index of the version open."""
    return not all(map(is_free, local_indexes(spec, settings).glob(f"v{version}_*/{IN_USE}")))


def stored_indexes(spec: Spec, settings: Settings) -> Storage:
    return settings.storage("indexes", spec.slug)


def local_indexes(spec: Spec, settings: Settings) -> Path:
    return settings.folder("indexes", spec.slug)


def collection_of(spec: Spec, folder: str) -> str:
    return f"{spec.slug}_{folder}"


def version_of(folder: str) -> str:
    return folder.partition("_")[0].removeprefix("v")


def snapshot_of(folder: str) -> str:
    return folder.partition("_")[2]


def build_lock(version: str) -> str:
    """The name of the lock under which a version's indexes are built and dropped."""
    return f"index-v{version}"


def newest_complete(files: Iterable[str], version: str) -> str:
    """The snapshot of a version's newest complete index among the stored files, or empty."""
    marked = (file.removesuffix(f"/{COMPLETE}") for file in files if file.endswith(f"/{COMPLETE}"))
    return max((snapshot_of(each) for each in marked if version_of(each) == version), default="")
