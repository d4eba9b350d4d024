"""A release with the catalogue it was trained on, which embeds rows without any service."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import NOT_LISTED, Catalogue
from twotower_core.data.clock import DAY
from twotower_core.data.dataset import TIME, conform
from twotower_core.data.feature_kinds import KINDS, FeatureKind
from twotower_core.data.history import History
from twotower_core.errors import InputError, suggestion
from twotower_core.model.score import ItemVectors
from twotower_core.release import Release
from twotower_core.spec.signature import Signature
from twotower_features.lookup.decoding import Decoder
from twotower_features.lookup.users import UserFeatures
from twotower_features.views import EVENT_TIME, USER_HISTORY, feature_name
from twotower_serving.index.catalogue_files import read_catalogue
from twotower_serving.retrieval.frame_encoding import (
    REQUEST_COLUMNS,
    column_of,
    encode_frame,
    ids_of,
    to_frame,
)
from twotower_serving.retrieval.query_embedding import EmbeddedRequests

_LISTS = ("item_ids", "times", "kinds", "lats", "lons")


@dataclass(frozen=True)
class Embedder:
    release: Release
    catalogue: Catalogue
    items: ItemVectors

    @classmethod
    def load(cls, release_folder: Path, catalogue_folder: Path) -> Self:
        release = Release.load(release_folder)
        catalogue, popularity = read_catalogue(catalogue_folder)
        return cls(release, catalogue, release.embed_items(catalogue, popularity))

    def embed(self, rows: Any) -> Floats:
        """A vector for each row of a frame or a dict of lists: items if it has `item_id`.

        Otherwise rows are queries, with any of the columns of a batch request and of Feast's
        `user_history` and `user_profile`, and those of `users.feast` as `view__feature`.
        """
        frame, release = to_frame(rows), self.release
        _refuse_unknown(frame.columns, input_columns(release.signature))
        if "item_id" in frame:
            _refuse_query_columns(frame.columns)
            return release.exported(self.items.vectors[self._rows(ids_of(frame, "item_id"))])
        if "user_id" in frame and "item_ids" not in frame:
            raise InputError(
                "The model knows a user by their history, not their id. Add the columns of "
                "Feast's `user_history`, or call /v1/embed, which looks them up."
            )
        if frame.is_empty():
            return release.exported(self.items.vectors[:0])
        anonymous = frame.with_columns(user_id=pl.lit("anyone"))
        if EVENT_TIME in frame and "time" not in frame:  # As Feast's offline lookups name it.
            anonymous = anonymous.rename({EVENT_TIME: "time"})
        requests, _ = encode_frame(anonymous, release.signature, self.catalogue)
        profile = {
            column: column_of(frame, name, kind)
            for name, (column, kind) in _user_features(release.signature).items()
        }
        history = self._history(frame, requests.time)
        users = replace(UserFeatures.cold(frame.height), history=history, profile=profile)
        embedded = EmbeddedRequests.of(release, self.catalogue, self.items, requests, users)
        return release.exported(embedded.queries.vectors)

    def _rows(self, ids: pl.Series) -> Ints:
        rows = self.catalogue.rows(ids)
        for unknown in ids.filter(rows == NOT_LISTED).head(1):
            raise InputError(f"The item `{unknown}` was not in this release's catalogue.")
        return rows

    def _history(self, frame: pl.DataFrame, now: Ints) -> History:
        """The rows' histories. Events with no time are taken to be a day apart."""
        signature, at = self.release.signature, pl.col("at")
        try:
            lists = conform(frame, {name: USER_HISTORY.features[name] for name in _LISTS}, {})
        except pl.exceptions.PolarsError:
            raise InputError(
                f"{', '.join(_LISTS)} should be lists as Feast returns them."
            ) from None
        lengths = lists["item_ids"].list.len().fill_null(0)
        events = (
            lists.with_columns(at=pl.int_ranges(lengths), now=now).explode("at").drop_nulls("at")
        )
        events = events.with_columns(pl.col(_LISTS).list.get(at, null_on_oob=True))
        decoder = Decoder(self.catalogue, signature)
        found = decoder.events(
            lengths.to_list(),
            events["times"].fill_null(events["now"] - (events["at"] + 1) * DAY).to_list(),
            ids_of(events, "item_ids").to_list(),
            events["kinds"].fill_null(signature.events.default_kind).to_list(),
            events["lats"].to_list(),
            events["lons"].to_list(),
        )
        return decoder.history(found.where(found.time < now[found.request]), frame.height)


def input_columns(signature: Signature) -> dict[str, pl.DataType]:
    """Every column that `Embedder.embed` accepts, with its type."""
    return {
        "item_id": pl.String(),
        "time": TIME,
        EVENT_TIME: TIME,
        **{name: kind.dtype for name, kind in REQUEST_COLUMNS.items()},
        **{name: KINDS[kind].dtype for name, kind in signature.events.features.items()},
        **USER_HISTORY.features,
        **{name: kind.dtype for name, (_, kind) in _user_features(signature).items()},
    }


def _user_features(signature: Signature) -> dict[str, tuple[str, FeatureKind]]:
    """Each user feature's column and kind, by Feast's name: its full one for the company's own."""
    users = signature.users
    names = {column: feature_name(column) for column in users.feature_columns}
    names |= {column: feature_name(column).replace(":", "__") for column in users.feast_columns}
    kinds = users.feature_columns | users.feast_columns
    return {name: (column, KINDS[kinds[column]]) for column, name in names.items()}


def _refuse_unknown(columns: list[str], known: Collection[str]) -> None:
    for name in columns:
        if name not in known:
            hint = suggestion(name, known) or f" The columns are {', '.join(known)}."
            raise InputError(f"The model has no input `{name}`.{hint}")


def _refuse_query_columns(columns: list[str]) -> None:
    if others := [name for name in columns if name != "item_id"]:
        raise InputError(
            f"With `item_id` the rows are items, which have no `{others[0]}`. "
            "Embed items and queries in separate calls."
        )
