"""A release with the catalogue it was trained on, which embeds rows without any service."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import NOT_LISTED, Catalogue
from twotower_core.data.clock import DAY
from twotower_core.data.dataset import FEATURE_TYPES, conform
from twotower_core.data.history import History
from twotower_core.data.requests import Requests
from twotower_core.errors import InputError
from twotower_core.model.score import ItemVectors
from twotower_core.ragged import offsets_of
from twotower_core.release import Release
from twotower_features.views import USER_HISTORY, feature_name
from twotower_serving.index.snapshots import read_content
from twotower_serving.retrieval.batch import read_requests

_LISTS = ("item_ids", "times", "kinds", "lats", "lons")


@dataclass(frozen=True)
class Embedder:
    release: Release
    catalogue: Catalogue
    items: ItemVectors

    @classmethod
    def load(cls, release_folder: Path, catalogue_folder: Path) -> Self:
        release = Release.load(release_folder)
        catalogue, popularity = read_content(catalogue_folder)
        return cls(release, catalogue, release.embed_items(catalogue, popularity))

    def embed(self, rows: Any) -> Floats:
        """A vector for each row of a frame or a dict of lists: items if it has `item_id`.

        Otherwise rows are queries, with the columns of a batch request and of Feast's
        `user_history` and `user_profile`. All are optional.
        """
        frame = pl.DataFrame(rows)
        if "item_id" in frame:
            return self.release.exported(self.items.vectors[self._rows(frame["item_id"])])
        if "user_id" in frame and "item_ids" not in frame:
            raise InputError(
                "The model knows a user by their history, not their id. Add the columns of "
                "Feast's `user_history`, or call /v1/embed, which looks them up."
            )
        spec = self.release.spec
        _, requests, _ = read_requests(
            frame.with_columns(user_id=pl.lit("anyone")), spec, spec, self.catalogue
        )
        profile = {
            column: frame[feature_name(column)].cast(FEATURE_TYPES[kind])
            for column, kind in spec.user_features.items()
            if feature_name(column) in frame
        }
        requests = replace(requests, columns={**requests.columns, **profile})
        history = self._history(frame, requests)
        queries = self.release.embed_queries(self.catalogue, self.items, requests, history)
        return self.release.exported(queries.vectors)

    def _rows(self, ids: pl.Series) -> Ints:
        rows = self.catalogue.rows(ids.cast(pl.String))
        for unknown in ids.filter(rows == NOT_LISTED).head(1):
            raise InputError(f"The item `{unknown}` was not in this release's catalogue.")
        return rows

    def _history(self, frame: pl.DataFrame, requests: Requests) -> History:
        """Events with no time are taken to be a day apart."""
        spec = self.release.spec
        lists = conform(frame, {name: USER_HISTORY.features[name] for name in _LISTS}, {})
        position = pl.int_ranges(pl.col("item_ids").list.len())
        events = lists.with_columns(at=position, now=requests.time).with_row_index("request")
        at = pl.col("at")
        events = events.explode("at").drop_nulls("at")
        events = events.with_columns(pl.col(_LISTS).list.get(at, null_on_oob=True))
        events = events.with_columns(
            row=self.catalogue.rows(events["item_ids"]),
            times=pl.col("times").fill_null(pl.col("now") - (at + 1) * DAY),
            kinds=pl.col("kinds").fill_null(spec.events.default_kind),
        ).filter(pl.col("row") != NOT_LISTED, pl.col("times") < pl.col("now"))
        events = events.filter(pl.int_range(pl.len()).over("request") < spec.model.history)
        return History(
            offsets_of(np.bincount(events["request"], minlength=len(requests))),
            events["row"].to_numpy(),
            events["times"].to_numpy(),
            events["kinds"].replace_strict(spec.events.weights, return_dtype=pl.Float32).to_numpy(),
            events["lats"].to_numpy(),
            events["lons"].to_numpy(),
        )
