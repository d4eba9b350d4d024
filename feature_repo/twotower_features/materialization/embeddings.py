"""The towers' vectors as features for other models: in Feast, and as Parquet files."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

import polars as pl

from twotower_core.data.dataset import TIME
from twotower_core.runtime.files import atomic, remove_drafts
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.definitions import register
from twotower_features.journal.journal import Journal
from twotower_features.materialization.rows import table_rows
from twotower_features.materialization.writer import writing
from twotower_features.online.connection import open_database
from twotower_features.views import ITEM_EMBEDDING, USER_EMBEDDING, USER_ID

_EXPORT = "embeddings"
_PUBLISHED = "published"
_FILES = {USER_EMBEDDING.name: "users.parquet", ITEM_EMBEDDING.name: "items.parquet"}


def publish(
    spec: Spec,
    settings: Settings,
    *,
    release: str,
    known_at: datetime,
    users: pl.DataFrame,
    items: pl.DataFrame,
) -> Path:
    """Replace the vectors with frames of `id` and `vector`, and return the folder of the export.

    If later vectors are already published, these go only into the offline store.
    """
    with writing(spec, settings) as writer:
        users = users.filter(~Journal(spec, settings).erased(users["id"]))
        online = all(writer.is_newest(view, known_at) for view in (USER_EMBEDDING, ITEM_EMBEDDING))
        if online:
            writer.note(_PUBLISHED, "")
        for view, frame in ((USER_EMBEDDING, users), (ITEM_EMBEDDING, items)):
            frame = frame.select("id", "vector", release=pl.lit(release))
            rows = table_rows(view, frame["id"], [frame[name] for name in view.features])
            writer.update(rows, known_at, online)
            if online:
                stamped = frame.with_columns(known_at=pl.lit(known_at).cast(TIME))
                with atomic(writer.repo / _EXPORT / _FILES[view.name]) as draft:
                    stamped.rename({"id": view.key}).write_parquet(draft)
        register(spec, settings)
        if online:
            writer.note(_PUBLISHED, release)
    return writer.repo / _EXPORT


def published_release(spec: Spec, settings: Settings) -> str | None:
    """The version whose vectors are all online, or None if no publication is known to be whole."""
    return open_database(spec, settings, timeout_s=2).note(_PUBLISHED) or None


def erase_from_export(repo: Path, user_ids: Sequence[str]) -> None:
    file = repo / _EXPORT / _FILES[USER_EMBEDDING.name]
    remove_drafts(file.parent)
    if file.exists():
        with atomic(file) as draft:
            others = ~pl.col(USER_ID).is_in(user_ids)
            pl.scan_parquet(file, glob=False).filter(others).sink_parquet(draft)
