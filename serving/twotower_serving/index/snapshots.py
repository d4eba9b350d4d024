"""Snapshots: the catalogue and its popularity at one time.

A snapshot is immutable. Its name is its time and a digest of its content, so names sort by age.
"""

import hashlib
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path

import numpy as np
import polars as pl

from twotower_core.data.catalogue import Catalogue
from twotower_core.data.market import Market
from twotower_core.errors import TwotowerError
from twotower_core.model.popularity import Popularity
from twotower_core.runtime.files import DRAFT_PREFIX, atomic, remove, write_text
from twotower_core.runtime.locks import lock
from twotower_core.settings import Settings
from twotower_core.spec import Spec

_STAMP = "%Y%m%dT%H%M%S%f"
_CURRENT, _ZONE, _ITEMS, _CELLS = "current", "timezone", "items.parquet", "cells.npy"


@dataclass(frozen=True)
class Snapshot:
    name: str
    catalogue: Catalogue
    popularity: Popularity

    @property
    def as_of(self) -> datetime:
        return datetime.strptime(self.name.partition("_")[0], _STAMP).replace(tzinfo=UTC)

    @staticmethod
    def open(spec: Spec, settings: Settings, name: str) -> "Snapshot":
        return _read(_root(spec, settings) / name)


def take_snapshot(market: Market, settings: Settings, as_of: datetime) -> Snapshot:
    """Store the market's catalogue and popularity. `as_of` is when its tables were read."""
    root = _root(market.spec, settings)
    with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=root) as scratch:
        content = Path(scratch, "content")
        popularity = write_content(market, content)
        name = f"{as_of.astimezone(UTC):{_STAMP}}_{_digest(content)}"
        with atomic(root / name) as draft:
            content.rename(draft)
    return Snapshot(name, market.catalogue, popularity)


def write_content(market: Market, folder: Path) -> Popularity:
    popularity = Popularity.of(market, market.end)
    popularity.save(folder)
    market.catalogue.items.write_parquet(folder / _ITEMS)
    np.save(folder / _CELLS, market.catalogue.cells.offsets)
    (folder / _ZONE).write_text(market.catalogue.timezone)
    return popularity


def read_content(folder: Path) -> tuple[Catalogue, Popularity]:
    """What `write_content` stored, with the rows in the order that any vectors share."""
    items = pl.read_parquet(folder / _ITEMS, glob=False)
    cell_offsets = np.load(folder / _CELLS)
    catalogue = Catalogue.in_order(items, cell_offsets, (folder / _ZONE).read_text())
    return catalogue, Popularity.load(folder)


def current_name(spec: Spec, settings: Settings) -> str | None:
    pointer = _root(spec, settings) / _CURRENT
    return pointer.read_text() if pointer.exists() else None


def current(spec: Spec, settings: Settings) -> Snapshot | None:
    """The snapshot that the champion is served with, and that a rollback keeps."""
    name = current_name(spec, settings)
    return Snapshot.open(spec, settings, name) if name else None


def make_current(spec: Spec, settings: Settings, snapshot: Snapshot) -> None:
    """Make a snapshot the current one, unless a newer one is."""
    root = _root(spec, settings)
    with lock(root / f"{_CURRENT}.lock"):
        if snapshot.name > (current_name(spec, settings) or ""):
            write_text(root / _CURRENT, snapshot.name)


def prune_snapshots(spec: Spec, settings: Settings, keep: Collection[str]) -> None:
    """Remove those older than the current one, except `keep`."""
    live = current_name(spec, settings) or ""
    for folder in _root(spec, settings).glob("[0-9]*"):
        if folder.name < live and folder.name not in keep:
            remove(folder)


def _root(spec: Spec, settings: Settings) -> Path:
    return settings.folder("snapshots", spec.slug)


def _digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:8]


@lru_cache(maxsize=1)  # Moving the alias seldom changes the snapshot.
def _read(folder: Path) -> Snapshot:
    try:
        return Snapshot(folder.name, *read_content(folder))
    except (OSError, ValueError, pl.exceptions.PolarsError) as error:
        raise TwotowerError(
            f"Cannot read the catalogue snapshot {folder}: {error}. Run `twotower refresh`."
        ) from error
