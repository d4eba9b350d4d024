"""A Parquet record of the feeds that were served, a row for each, written by its own thread."""

import logging
import re
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any

import orjson
import polars as pl

from twotower_core.data.clock import to_micros
from twotower_core.data.dataset import TIME
from twotower_core.errors import TwotowerError
from twotower_core.runtime.parquet import for_each_file
from twotower_core.runtime.storage import Storage
from twotower_core.settings import Settings
from twotower_core.spec import Spec
from twotower_features.journal.journal import Journal
from twotower_features.locks import hold
from twotower_serving.retrieval.requests import RecommendRequest

_ERASING = "erasing"
_DAY = r"\d{4}-\d\d-\d\d"
_FLUSH_SECONDS = 10
_MOST_WAITING = 50_000  # If the storage stalls, the oldest are dropped: requests matter more.

_ITEM = pl.Struct({"id": pl.String, "score": pl.Float32, "distance_km": pl.Float32})
_ANSWER: dict[str, Any] = {
    "request_id": pl.String,
    "release": pl.String,
    "degraded": pl.List(pl.String),
    "cold": pl.Boolean,
    "items": pl.List(_ITEM),
}
_LINE: dict[str, Any] = {
    "served_at": pl.Int64,
    "route": pl.String,
    "alias": pl.String,
    "user_id": pl.String,
    "time": pl.Int64,
    "lat": pl.Float64,
    "lon": pl.Float64,
    "query": pl.String,
    "group": pl.String,
    "answer": pl.Struct(_ANSWER),
}

_log = logging.getLogger(__name__)


class ServedLog:
    def __init__(self, spec: Spec, settings: Settings, alias: str) -> None:
        self._spec, self._settings, self._alias = spec, settings, alias
        self._journal = Journal(spec, settings)
        self._waiting: deque[bytes] = deque(maxlen=_MOST_WAITING)

    def add(self, route: str, request: RecommendRequest, answer: bytes, timezone: str) -> None:
        """Queue the JSON that was sent. Polars parses it later, without holding the GIL."""
        line = {
            "served_at": time.time_ns() // 1000,
            "route": route,
            "alias": self._alias,
            "user_id": request.user_id,
            "time": to_micros(request.when(timezone)),
            "lat": request.lat,
            "lon": request.lon,
            "query": request.query,
            "group": request.group,
            "answer": orjson.Fragment(answer),
        }
        self._waiting.append(orjson.dumps(line))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Write every few seconds, and once more at the end."""
        stopping = threading.Event()

        def write() -> None:
            while not stopping.wait(_FLUSH_SECONDS):
                self._flush()

        thread = threading.Thread(target=write, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stopping.set()
            thread.join()
            self._flush()

    def _flush(self) -> None:
        lines = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not lines:
            return
        table = pl.read_ndjson(b"\n".join(lines), schema=_LINE).unnest("answer")
        name = f"{datetime.now(UTC):%Y-%m-%d/%H%M%S}-{uuid.uuid4().hex[:8]}.parquet"
        try:
            # An erasure sees the file, or is seen here.
            with hold(self._spec, self._settings, _ERASING, shared=True, despite_outage=True):
                table = table.filter(~self._journal.erased_as_far_as_known(table["user_id"]))
                table = table.cast({"served_at": TIME, "time": TIME})
                _write(table, folder(self._spec, self._settings), name)
        except (OSError, TwotowerError, pl.exceptions.PolarsError) as error:
            _log.error("%d answers are missing from the served log: %s", len(lines), error)


def folder(spec: Spec, settings: Settings) -> Storage:
    """The folder of the log, with a subfolder for each UTC day."""
    return settings.storage("served", spec.slug)


def erase_user(spec: Spec, settings: Settings, user_id: str) -> None:
    """Remove a user whose erasure is in the journal already."""
    root = folder(spec, settings)
    with hold(spec, settings, _ERASING):  # Files written from now on leave the user out.
        for day in _days(root):
            (root / day).remove_drafts()
        files = [name for name in root.names() if re.fullmatch(rf"{_DAY}/\d.*\.parquet", name)]

    def others(file: str) -> pl.DataFrame | None:
        """A file's rows less the user's, or None if it has none of them."""
        content = root.path_or_content(file)
        if user_id not in pl.read_parquet(content, columns=["user_id"], glob=False)["user_id"]:
            return None
        return pl.read_parquet(content, glob=False).filter(pl.col("user_id") != user_id)

    for file, rows in zip(files, for_each_file(root, others, files), strict=True):
        if rows is not None:
            _write(rows, root, file)


def prune(spec: Spec, settings: Settings) -> None:
    """Delete the days that ended more than `serving.log_days` days ago."""
    if days := spec.serving.log_days:
        root, oldest = folder(spec, settings), datetime.now(UTC) - timedelta(days=days)
        for day in _days(root):
            if day < f"{oldest:%Y-%m-%d}":
                (root / day).clear()


def _days(root: Storage) -> list[str]:
    return [name for name in root.children() if re.fullmatch(_DAY, name)]


def _write(table: pl.DataFrame, root: Storage, name: str) -> None:
    with root.writing(name, durable=False) as file:
        table.write_parquet(file)
