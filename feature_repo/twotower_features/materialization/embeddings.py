"""The towers' vectors as features for other models: in Feast, and as Parquet files."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from datetime import datetime

import polars as pl

from twotower_core.arrays import Floats
from twotower_core.data.dataset import TIME
from twotower_core.runtime.parquet import parquet_writer, scan_parquet
from twotower_core.runtime.progress import Progress, unwatched
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.definitions import register
from twotower_features.journal.journal import Journal
from twotower_features.materialization.changes import Changes, Computation
from twotower_features.materialization.rows import Rows, table_rows
from twotower_features.materialization.writer import writing
from twotower_features.online.connection import open_database
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING, USER_ID, View

EXPORT = "embeddings"
_PUBLISHED = "published"
_FILES = {USER_EMBEDDING.name: "users.parquet", ITEM_EMBEDDING.name: "items.parquet"}


def vector_rows(view: View, release: str, ids: pl.Series, vectors: Floats) -> Rows:
    """The rows of an embedding view, from `[ids, dimensions]`."""
    lists = pl.Series("vector", vectors).cast(view.features["vector"])
    return table_rows(view, ids, [lists, pl.repeat(release, len(ids), eager=True).alias("release")])


def publish(
    spec: Spec,
    settings: Settings,
    *,
    release: str,
    dimensions: int,
    known_at: datetime,
    users: Computation,
    items: Computation,
    erasures: int,
    progress: Progress = unwatched,
) -> str | None:
    """Replace the vectors, and return where the export is.

    If later vectors are already published, these go only into the offline store. If there have been
    more `erasures` than the users' rows know of, nothing is done and the result is None.
    """
    with writing(spec, settings) as writer:
        if Journal(spec, settings).erasures() != erasures:
            return None
        online = all(writer.is_newest(view, known_at) for view in (USER_EMBEDDING, ITEM_EMBEDDING))
        if online:
            writer.note(_PUBLISHED, "")
        for vectors in (users, items):
            exporting = _exporting(writer.repo, vectors.view, dimensions, known_at)
            with exporting if online else nullcontext() as export:
                writer.update(vectors, known_at, online, progress, copy_to=export)
        register(spec, settings)
        if online:
            writer.note(_PUBLISHED, release)
    return writer.repo.locate(EXPORT)


@contextmanager
def _exporting(
    repo: Storage, view: View, dimensions: int, known_at: datetime
) -> Iterator[Callable[[Changes], None]]:
    vector = pl.Array(pl.Float32, dimensions)
    schema = pl.Schema(
        {view.key: pl.String(), "vector": vector, "release": pl.String(), "known_at": TIME}
    )
    with parquet_writer(repo / EXPORT, _FILES[view.name], schema) as write:
        yield lambda rows: write(
            rows.features.select(
                rows.ids.alias(view.key), "vector", "release", known_at=known_at
            ).cast(schema)
        )


def published_release(spec: Spec, settings: Settings) -> str | None:
    """The version whose vectors are all online, or None if no publication is known to be whole."""
    return open_database(spec, settings, timeout_s=2).note(_PUBLISHED) or None


def erase_from_export(repo: Storage, user_ids: Sequence[str]) -> None:
    folder, name = repo / EXPORT, _FILES[USER_EMBEDDING.name]
    folder.remove_drafts()
    if folder.exists(name):
        with folder.writing(name) as draft:
            others = ~pl.col(USER_ID).is_in(user_ids)
            scan_parquet(folder, [name]).filter(others).sink_parquet(draft)
