"""Snapshots: the catalogue and its popularity at one time, under each signature that is served.

Each is an immutable folder in the storage. Names sort by age, and `current` names the live one.
"""

import hashlib
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from pathlib import Path

import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.market import ShardedMarket
from twotower_core.errors import TwotowerError
from twotower_core.model.popularity import Popularity
from twotower_core.runtime.files import DRAFT_PREFIX, atomic, remove
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_features.locks import hold
from twotower_serving.index.catalogue_files import ITEMS, read_catalogue, write_catalogue

_STAMP = "%Y%m%dT%H%M%S%f"
_CURRENT, _AS_OF = "current", "as-of"


@dataclass(frozen=True)
class Snapshot:
    """A snapshot as one signature reads it."""

    name: str
    as_of: datetime  # When its tables were read.
    catalogue: Catalogue
    popularity: Popularity

    @staticmethod
    def open(spec: Spec, settings: Settings, name: str, signature: Signature) -> Snapshot:
        folder = (_stored(spec, settings) / name).local_copy(_local(spec, settings) / name)
        # Version 0.1 kept one catalogue, at the top, for all signatures.
        return _read(folder, folder if (folder / ITEMS).exists() else folder / signature.tables_key)


def take_snapshot(
    market: ShardedMarket,
    settings: Settings,
    as_of: datetime,
    others: Sequence[ShardedMarket] = (),
    *,
    backfill: bool = False,
) -> Snapshot:
    """Store a market's catalogue and popularity, and those of its readings for other signatures."""
    root, stored = _local(market.spec, settings), _stored(market.spec, settings)
    key = market.spec.signature.tables_key
    markets = {each.spec.signature.tables_key: each for each in (*others, market)}
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=root) as scratch:
        content = Path(scratch, "content")
        popularity = {name: write_catalogue(each, content / name) for name, each in markets.items()}
        (content / _AS_OF).write_text(as_of.isoformat())
        stamp = as_of if backfill else _after_any_in_the_future(stored, as_of)
        name = f"{stamp.astimezone(UTC):{_STAMP}}_{_digest(content)}"
        with atomic(root / name) as draft:
            content.rename(draft)
    (stored / name).put_folder(root / name)
    return Snapshot(name, as_of, market.catalogue, popularity[key])


def covers(spec: Spec, settings: Settings, name: str, signature: Signature) -> bool:
    """Whether a snapshot has the catalogue as a signature reads it."""
    folder = _stored(spec, settings) / name
    return folder.exists(f"{signature.tables_key}/{ITEMS}") or folder.exists(ITEMS)


def current_name(spec: Spec, settings: Settings) -> str | None:
    """The snapshot that the champion is served with, and that a rollback keeps."""
    name = _stored(spec, settings).read_if_exists(_CURRENT)
    return name.decode() if name else None


def current_as_of(spec: Spec, settings: Settings) -> datetime | None:
    """When the tables of the current snapshot were read."""
    name = current_name(spec, settings)
    return _as_of(_stored(spec, settings) / name, name) if name else None


def make_current(spec: Spec, settings: Settings, name: str) -> None:
    """Make a snapshot the current one, unless a newer one is."""
    with hold(spec, settings, "snapshots", despite_outage=True):
        if name > (current_name(spec, settings) or ""):
            _stored(spec, settings).write(_CURRENT, name.encode())


def prune_snapshots(spec: Spec, settings: Settings, keep: Collection[str]) -> None:
    """Remove those older than the current one, except `keep`."""
    stored, live = _stored(spec, settings), current_name(spec, settings) or ""
    for name in _names(stored):
        if name < live and name not in keep:
            (stored / name).clear()


def prune_copies(spec: Spec, settings: Settings, keep: Collection[str]) -> None:
    """Remove the home's copies of those older than the newest of `keep`, except `keep`."""
    for folder in _local(spec, settings).glob("[0-9]*"):
        if folder.name < max(keep, default="") and folder.name not in keep:
            remove(folder)


def _stored(spec: Spec, settings: Settings) -> Storage:
    return settings.storage("snapshots", spec.slug)


def _local(spec: Spec, settings: Settings) -> Path:
    return settings.folder("snapshots", spec.slug)


def _names(stored: Storage) -> list[str]:
    return [name for name in stored.children() if name[0].isdigit()]


def _stamp_of(name: str) -> datetime:
    return datetime.strptime(name.partition("_")[0], _STAMP).replace(tzinfo=UTC)


def _as_of(folder: Storage, name: str) -> datetime:
    content = folder.read_if_exists(_AS_OF)
    return datetime.fromisoformat(content.decode()) if content else _stamp_of(name)


def _after_any_in_the_future(stored: Storage, as_of: datetime) -> datetime:
    """The time to name a snapshot by, so that one taken by a fast clock does not stay newest."""
    newest = max(map(_stamp_of, _names(stored)), default=as_of)
    return newest + timedelta(microseconds=1) if newest > datetime.now(UTC) else as_of


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*/*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


@lru_cache(maxsize=1)  # Moving the alias seldom changes the snapshot.
def _read(folder: Path, part: Path) -> Snapshot:
    try:
        return Snapshot(
            folder.name, _as_of(Storage(str(folder)), folder.name), *read_catalogue(part)
        )
    except (OSError, ValueError, pl.exceptions.PolarsError) as error:
        raise TwotowerError(
            f"Cannot read the catalogue snapshot {folder}: {error}. Run `twotower refresh`."
        ) from error
