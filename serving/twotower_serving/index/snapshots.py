"""Snapshots: the catalogue and its popularity at one time, under each signature that is served.

A snapshot is an immutable folder. Names sort by age, and `current` names the one that is live.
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
from twotower_core.runtime.files import DRAFT_PREFIX, atomic, remove, write_text
from twotower_core.runtime.locks import lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_core.spec.signature import Signature
from twotower_serving.index.catalogue_files import has_catalogue, read_catalogue, write_catalogue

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
    def open(spec: Spec, settings: Settings, name: str, signature: Signature) -> "Snapshot":
        folder = _root(spec, settings) / name
        return _read(folder, _part(folder, signature))


def take_snapshot(
    market: ShardedMarket,
    settings: Settings,
    as_of: datetime,
    others: Sequence[ShardedMarket] = (),
    *,
    backfill: bool = False,
) -> Snapshot:
    """Store a market's catalogue and popularity, and those of its readings for other signatures."""
    root, key = _root(market.spec, settings), market.spec.signature.tables_key
    markets = {each.spec.signature.tables_key: each for each in (*others, market)}
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=root) as scratch:
        content = Path(scratch, "content")
        popularity = {name: write_catalogue(each, content / name) for name, each in markets.items()}
        (content / _AS_OF).write_text(as_of.isoformat())
        stamp = as_of if backfill else _after_any_in_the_future(root, as_of)
        name = f"{stamp.astimezone(UTC):{_STAMP}}_{_digest(content)}"
        with atomic(root / name) as draft:
            content.rename(draft)
    return Snapshot(name, as_of, market.catalogue, popularity[key])


def covers(spec: Spec, settings: Settings, name: str, signature: Signature) -> bool:
    """Whether a snapshot has the catalogue as a signature reads it."""
    return has_catalogue(_part(_root(spec, settings) / name, signature))


def current_name(spec: Spec, settings: Settings) -> str | None:
    """The snapshot that the champion is served with, and that a rollback keeps."""
    pointer = _root(spec, settings) / _CURRENT
    return pointer.read_text() if pointer.exists() else None


def current_as_of(spec: Spec, settings: Settings) -> datetime | None:
    """When the tables of the current snapshot were read."""
    name = current_name(spec, settings)
    return _as_of(_root(spec, settings) / name) if name else None


def make_current(spec: Spec, settings: Settings, name: str) -> None:
    """Make a snapshot the current one, unless a newer one is."""
    root = _root(spec, settings)
    with lock(root / f"{_CURRENT}.lock"):
        if name > (current_name(spec, settings) or ""):
            write_text(root / _CURRENT, name)


def prune_snapshots(spec: Spec, settings: Settings, keep: Collection[str]) -> None:
    """Remove those older than the current one, except `keep`."""
    live = current_name(spec, settings) or ""
    for folder in _root(spec, settings).glob("[0-9]*"):
        if folder.name < live and folder.name not in keep:
            remove(folder)


def _root(spec: Spec, settings: Settings) -> Path:
    return settings.folder("snapshots", spec.slug)


def _part(folder: Path, signature: Signature) -> Path:
    """The folder of one signature's catalogue. Version 0.1 kept one, at the top, for all."""
    return folder if has_catalogue(folder) else folder / signature.tables_key


def _stamp_of(folder: Path) -> datetime:
    return datetime.strptime(folder.name.partition("_")[0], _STAMP).replace(tzinfo=UTC)


def _as_of(folder: Path) -> datetime:
    file = folder / _AS_OF
    return datetime.fromisoformat(file.read_text()) if file.exists() else _stamp_of(folder)


def _after_any_in_the_future(root: Path, as_of: datetime) -> datetime:
    """The time to name a snapshot by, so that one taken by a fast clock does not stay newest."""
    newest = max(map(_stamp_of, root.glob("[0-9]*")), default=as_of)
    return newest + timedelta(microseconds=1) if newest > datetime.now(UTC) else as_of


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.glob("*/*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


@lru_cache(maxsize=1)  # Moving the alias seldom changes the snapshot.
def _read(folder: Path, part: Path) -> Snapshot:
    try:
        return Snapshot(folder.name, _as_of(folder), *read_catalogue(part))
    except (OSError, ValueError, pl.exceptions.PolarsError) as error:
        raise TwotowerError(
            f"Cannot read the catalogue snapshot {folder}: {error}. Run `twotower refresh`."
        ) from error
