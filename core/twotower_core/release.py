"""A trained model: its signature, vocabulary and weights. It is immutable, and holds no pickle."""

from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import torch
from safetensors.torch import load_file, save_file
from scipy.linalg import orthogonal_procrustes

from twotower_core.arrays import Floats
from twotower_core.data.catalogue import NOT_LISTED, Catalogue
from twotower_core.data.history import History
from twotower_core.data.market import Market
from twotower_core.data.request_batch import Requests
from twotower_core.data.trained_inputs import TrainedInputs
from twotower_core.model.default_requests import default_requests
from twotower_core.model.history_features import HistoryFeatures, local_minute
from twotower_core.model.popularity import Popularity
from twotower_core.model.score import ItemVectors, Queries
from twotower_core.model.towers import HistoryItems, Towers
from twotower_core.model.vocabulary import ITEM_ID, Columns, Vocabulary
from twotower_core.ragged import owners_of
from twotower_core.release_manifest import (
    Ablation,
    Manifest,
    format_for,
    reading_release,
    sha256_of,
)
from twotower_core.runtime.files import atomic
from twotower_core.spec.signature import Signature

_WEIGHTS = "weights.safetensors"
_ITEMS_AT_ONCE = 65_536
_USERS_ALIGNED = 1000


@dataclass(frozen=True)
class Release:
    vocabulary: Vocabulary
    towers: Towers
    inputs: TrainedInputs
    ablation: Ablation
    trained_through: datetime  # It has learned from events before this time only.
    rotation: Floats  # Orthogonal; applied by `exported`.

    @property
    def signature(self) -> Signature:
        return self.vocabulary.signature

    @property
    def parameters(self) -> int:
        return self.towers.table.numel() + sum(each.numel() for each in self.towers.parameters())

    @torch.inference_mode()
    def embed_items(self, catalogue: Catalogue, popularity: Popularity) -> ItemVectors:
        """The item tower's output. An item new to it goes by its content and place."""
        catalogue = self.inputs.catalogue(catalogue)
        encoded = self.vocabulary.encode(self.inputs.known(item_columns(catalogue)), len(catalogue))
        vectors, traits = [], []
        for start in range(0, len(catalogue), _ITEMS_AT_ONCE):
            rows = np.arange(start, min(start + _ITEMS_AT_ONCE, len(catalogue)))
            points = catalogue.points[rows] if catalogue.located else None
            counts = torch.from_numpy(popularity.columns[rows])
            vector, known = self.towers.items(self.towers.table, encoded.take(rows), points, counts)
            vectors.append(self.towers.finished(vector, counts))
            traits.append(torch.cat(known, 1))
        return ItemVectors(torch.cat(vectors).numpy(), self.towers.tower, torch.cat(traits).numpy())

    @torch.inference_mode()
    def embed_queries(
        self, catalogue: Catalogue, items: ItemVectors, requests: Requests, history: History
    ) -> Queries:
        """The query tower's output. Memory grows with `history`: pass a few million events."""
        count, inputs = len(requests), self.inputs
        history = (
            inputs.history(history, requests) if self.ablation.history else History.empty(count)
        )
        catalogue, requests = inputs.catalogue(catalogue), inputs.requests(requests)
        habits = HistoryFeatures.of(
            catalogue, requests, local_minute(requests, self.signature.timezone), history
        )
        size = self.towers.dimensions
        traits = torch.from_numpy(items.traits.take(habits.rows, axis=0))
        embedded, distance, repeat = self.towers.queries(
            self.towers.table,
            self.vocabulary.encode(inputs.known(requests.columns), count),
            requests,
            habits,
            HistoryItems(*traits.split_with_sizes([size, traits.shape[1] - size], 1)),
            np.arange(len(habits.rows)),
        )
        vectors, own = embedded.numpy(), items.vectors.take(habits.rows, axis=0)
        inner = np.einsum("pw,pw->p", vectors.take(owners_of(habits.offsets), axis=0), own)
        bonus = repeat.bonus(torch.from_numpy(inner)).numpy()
        weights = distance.numpy() if inputs.distances else np.zeros(distance.shape, np.float32)
        return Queries(vectors, weights, habits.offsets, habits.rows, bonus)

    def exported(self, vectors: Floats) -> Floats:
        """The towers' own output among item or query vectors, in the space that releases share."""
        rotated: Floats = vectors[:, : self.towers.dimensions] @ self.rotation
        return rotated

    def user_vectors(
        self,
        catalogue: Catalogue,
        items: ItemVectors,
        history: History,
        profiles: Columns,
        end: int,
    ) -> Floats:
        """Each user's exported vector where there is no request: that of their default one."""
        requests = default_requests(history, profiles, end, self.signature.timezone)
        return self.exported(self.embed_queries(catalogue, items, requests, history).vectors)

    def aligned_to(self, previous: Self, market: Market, popularity: Popularity) -> Self:
        """The same model, exporting vectors as near as a rotation gets to the previous ones.

        Users count as much as items, since they use directions that no item does.
        """
        catalogue, log = market.catalogue, market.log
        known = catalogue.rows(previous.vocabulary.known[ITEM_ID])
        known = known[known != NOT_LISTED]
        if previous.towers.dimensions != self.towers.dimensions or not len(known):
            return self
        users = np.arange(0, len(log.user_ids), len(log.user_ids) // _USERS_ALIGNED + 1)
        profiles = {name: column.gather(users) for name, column in market.profiles.items()}
        profiles |= market.user_values(users, np.full(len(users), market.end))

        def anchors(release: Release) -> Floats:
            items = release.embed_items(catalogue, popularity)
            history = log.history(users, log.offsets[users + 1], release.signature.model.history)
            sides = (
                release.exported(items.vectors[known]),
                release.user_vectors(catalogue, items, history, profiles, market.end),
            )
            return np.concatenate([side / np.linalg.norm(side) for side in sides], dtype=np.float64)

        rotation = self.rotation @ orthogonal_procrustes(anchors(self), anchors(previous))[0]
        return replace(self, rotation=np.ascontiguousarray(rotation, np.float32))

    def save(self, folder: Path) -> None:
        with atomic(folder) as draft:
            draft.mkdir()
            self.vocabulary.save(draft)
            rotation = torch.from_numpy(self.rotation)
            save_file({**self.towers.state_dict(), "rotation": rotation}, draft / _WEIGHTS)
            Manifest(
                format=format_for(self.signature),
                signature=self.signature,
                inputs=self.inputs,
                ablation=self.ablation,
                trained_through=self.trained_through,
                sha256={path.name: sha256_of(path) for path in sorted(draft.iterdir())},
            ).write(draft)

    @classmethod
    def load(cls, folder: Path) -> Self:
        manifest = Manifest.read(folder)
        with reading_release(folder):
            manifest.verify(folder)
            vocabulary = Vocabulary.load(manifest.signature, folder)
            weights = load_file(folder / _WEIGHTS)
            rotation = weights.pop("rotation").numpy()
            towers = Towers(manifest.signature.model, manifest.ablation, 0, vocabulary.width)
            towers.table, towers.evidence = weights["table"], weights["evidence"]
            towers.load_state_dict(weights)
        if manifest.format == 1:
            vocabulary = vocabulary.renormalized()
        inputs = manifest.inputs or _inputs_of_format_1(manifest.signature, towers)
        return cls(
            vocabulary, towers.eval(), inputs, manifest.ablation, manifest.trained_through, rotation
        )


def item_columns(catalogue: Catalogue) -> dict[str, pl.Series]:
    return catalogue.items.to_dict()


def _inputs_of_format_1(signature: Signature, towers: Towers) -> TrainedInputs:
    """What a release that does not say must have seen. Untrained place weights are all equal."""
    searches = ["query"] if signature.events.query else []
    return TrainedInputs(
        columns=(ITEM_ID, *searches, *signature.feature_columns),
        request_places=len(towers.query_place.unique()) > 1,
        item_places=len(towers.item_place.unique()) > 1,
        dates_in=None,
    )
