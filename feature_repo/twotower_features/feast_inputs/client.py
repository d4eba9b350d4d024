"""Reading the features of `users.feast` or `items.feast` from Feast's online and offline stores."""

import threading
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from feast.protos.feast.types.EntityKey_pb2 import EntityKey
from feast.protos.feast.types.Value_pb2 import Value
from feast.type_map import feast_value_type_to_python_type
from feast.utils import make_tzaware

from twotower_core.arrays import Bools, Ints
from twotower_core.data.clock import to_micros
from twotower_core.data.feature_log import FeatureLog
from twotower_core.spec.signature import EntityInputs
from twotower_features.feast_inputs.connection import (
    open_store,
    registered_views,
    require_online_store,
)
from twotower_features.feast_inputs.offline_logs import read_log
from twotower_features.feast_inputs.outages import reaching
from twotower_features.feast_inputs.requested_views import RequestedView, requested_views

_IDS_AT_ONCE = 1024
_KEY_FIELDS = {pl.String(): "string_val", pl.Int32(): "int32_val", pl.Int64(): "int64_val"}


@dataclass(frozen=True)
class OnlineValues:
    """What the online store has for some ids, each at a time."""

    columns: dict[str, pl.Series]  # Null where a value is missing, has expired or is too new.
    too_new: Bools  # The store has only a later value, so the one that held then is unknown.
    empty_views: list[str]  # Those that have no row for any of the ids, not even an expired one.


class FeastClient:
    """Reads the registry once, on opening. Any call may raise `FeastDownError`, or wait long."""

    def __init__(self, repo: Path, inputs: EntityInputs) -> None:
        self.where = f"{inputs.prefix}s.feast"
        self._store = open_store(repo, self.where)
        self.views = requested_views(registered_views(self._store, self.where), inputs, self.where)
        # Feast has one connection to SQLite, and threads that use it at once get wrong rows.
        is_sqlite = self._store.config.online_store.type == "sqlite"
        self._turn = threading.Lock() if is_sqlite else nullcontext()

    def online(self, ids: pl.Series, time: Ints, until: Ints) -> OnlineValues:
        """The newest values, if they are stamped before `until` and have not expired at `time`."""
        columns, too_new, empty_views = {}, np.zeros(len(ids), bool), []
        for view in self.views:
            stamped, rows = self._newest(view, ids)
            found = stamped > 0
            later = found & (stamped >= until)
            usable = found & ~later & (time - stamped <= (view.ttl or np.inf))
            too_new |= later
            empty_views += [] if found.any() else [view.definition.name]
            for feature in view.features:
                values = [
                    feast_value_type_to_python_type(row[feature.name])
                    if use and feature.name in row
                    else None
                    for row, use in zip(rows, usable.tolist(), strict=True)
                ]
                with reaching("online store", self.where):  # It may hold a type of the past.
                    columns[feature.column] = feature.column_of(values)
        return OnlineValues(columns, too_new, empty_views)

    def ping(self) -> None:
        """Make a round trip to the online store for each view."""
        self.online(pl.Series(["0"]), np.zeros(1, np.int64), np.zeros(1, np.int64))

    def offline(self, view: RequestedView, ids: pl.Series, first: int, last: int) -> FeatureLog:
        """The log of some ids in a view, complete for any time from `first` to `last`."""
        return read_log(self._store, view, ids, first, last, self.where)

    def _newest(self, view: RequestedView, ids: pl.Series) -> tuple[Ints, list[dict[str, Value]]]:
        """The stamp and the values of each id's row in the online store: 0 and none without one.

        `get_online_features` makes the same call, but may read the registry again in a request.
        """
        keys: list[Any] = list(map(view.key_of, ids.to_list()))
        field, names = _KEY_FIELDS[view.key_dtype], [feature.name for feature in view.features]
        possible = [at for at, key in enumerate(keys) if key is not None]
        stamped = np.zeros(len(ids), np.int64)
        rows: list[dict[str, Value]] = [{}] * len(ids)
        for start in range(0, len(possible), _IDS_AT_ONCE):
            some = possible[start : start + _IDS_AT_ONCE]
            entities = [
                EntityKey(join_keys=[view.key], entity_values=[Value(**{field: keys[at]})])
                for at in some
            ]
            with self._turn, reaching("online store", self.where):
                require_online_store(self._store)
                found = self._store.provider.online_read(
                    self._store.config, view.definition, entities, names
                )
            for at, (stamp, row) in zip(some, found, strict=True):
                if stamp and row:
                    stamped[at], rows[at] = to_micros(make_tzaware(stamp)), row
        return stamped, rows
