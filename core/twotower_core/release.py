"""A trained model: its spec, vocabulary and weights. It is immutable, and holds no pickle."""

import hashlib
import json
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Self

import numpy as np
import polars as pl
import torch
from pydantic import BaseModel
from safetensors.torch import load_file, save_file
from scipy.linalg import orthogonal_procrustes

from twotower_core.arrays import Floats
from twotower_core.data.catalogue import NOT_LISTED, Catalogue
from twotower_core.data.history import History
from twotower_core.data.market import Market
from twotower_core.data.requests import Requests
from twotower_core.errors import TwotowerError
from twotower_core.model.default_requests import default_requests
from twotower_core.model.history_features import HistoryFeatures, local_minute
from twotower_core.model.popularity import Popularity
from twotower_core.model.score import ItemVectors, Queries
from twotower_core.model.towers import Ablation, HistoryItems, Towers
from twotower_core.model.vocabulary import ITEM_ID, Vocabulary
from twotower_core.ragged import owners_of
from twotower_core.runtime.files import atomic
from twotower_core.spec import Spec

FORMAT = 1

_MANIFEST, _WEIGHTS = "release.json", "weights.safetensors"
_ITEMS_AT_ONCE = 65_536
_USERS_ALIGNED = 1000


class _Manifest(BaseModel):
    format: int
    spec: Spec
    ablation: Ablation
    trained_through: datetime
    sha256: dict[str, str]


@dataclass(frozen=True)
class Release:
    vocabulary: Vocabulary
    towers: Towers
    ablation: Ablation
    trained_through: datetime  # It has learned from events before this time only.
    rotation: Floats  # Orthogonal; applied by `exported`.

    @property
    def spec(self) -> Spec:
        return self.vocabulary.spec

    @property
    def parameters(self) -> int:
        return self.towers.table.numel() + sum(each.numel() for each in self.towers.parameters())

    @torch.inference_mode()
    def embed_items(self, catalogue: Catalogue, popularity: Popularity) -> ItemVectors:
        """The item tower's output. An item new to it goes by its content and place."""
        encoded = self.vocabulary.encode(item_columns(catalogue), len(catalogue))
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
        count = len(requests)
        if not self.ablation.history:
            history = no_history(count)
        habits = HistoryFeatures.of(
            catalogue, requests, local_minute(requests, self.spec.timezone), history
        )
        size = self.towers.dimensions
        traits = torch.from_numpy(items.traits.take(habits.rows, axis=0))
        embedded, distance, repeat = self.towers.queries(
            self.towers.table,
            self.vocabulary.encode(requests.columns, count),
            requests,
            habits,
            HistoryItems(*traits.split_with_sizes([size, traits.shape[1] - size], 1)),
            np.arange(len(habits.rows)),
        )
        vectors, own = embedded.numpy(), items.vectors.take(habits.rows, axis=0)
        inner = np.einsum("pw,pw->p", vectors.take(owners_of(habits.offsets), axis=0), own)
        bonus = repeat.bonus(torch.from_numpy(inner)).numpy()
        return Queries(vectors, distance.numpy(), habits.offsets, habits.rows, bonus)

    def exported(self, vectors: Floats) -> Floats:
        """The towers' own output among item or query vectors, in the space that releases share."""
        return vectors[:, : self.towers.dimensions] @ self.rotation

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
        requests = default_requests(market).take(users)

        def anchors(release: Release) -> Floats:
            items = release.embed_items(catalogue, popularity)
            history = log.history(users, log.offsets[users + 1], release.spec.model.history)
            queries = release.embed_queries(catalogue, items, requests, history)
            sides = map(release.exported, (items.vectors[known], queries.vectors))
            return np.concatenate([side / np.linalg.norm(side) for side in sides], dtype=np.float64)

        rotation = self.rotation @ orthogonal_procrustes(anchors(self), anchors(previous))[0]
        return replace(self, rotation=np.ascontiguousarray(rotation, np.float32))

    def save(self, folder: Path) -> None:
        with atomic(folder) as draft:
            draft.mkdir()
            self.vocabulary.save(draft)
            rotation = torch.from_numpy(self.rotation)
            save_file({**self.towers.state_dict(), "rotation": rotation}, draft / _WEIGHTS)
            manifest = _Manifest(
                format=FORMAT,
                spec=_without_paths(self.spec),
                ablation=self.ablation,
                trained_through=self.trained_through,
                sha256={path.name: _sha256(path) for path in sorted(draft.iterdir())},
            )
            (draft / _MANIFEST).write_text(manifest.model_dump_json(indent=2), encoding="utf-8")

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            content = json.loads((folder / _MANIFEST).read_bytes())
            if content["format"] > FORMAT:
                raise TwotowerError(
                    f"The release in {folder} has format {content['format']}, and this twotower "
                    f"reads up to {FORMAT}. Upgrade twotower."
                )
            manifest = _Manifest.model_validate(content)
            for name, digest in manifest.sha256.items():
                if _sha256(folder / name) != digest:
                    raise ValueError(f"{name} has changed since it was written")
            vocabulary = Vocabulary.load(manifest.spec, folder)
            weights = load_file(folder / _WEIGHTS)
            rotation = weights.pop("rotation").numpy()
            towers = Towers(manifest.spec.model, manifest.ablation, 0, vocabulary.width)
            towers.table, towers.evidence = weights["table"], weights["evidence"]
            towers.load_state_dict(weights)
        except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
            raise TwotowerError(
                f"The release in {folder} is corrupt: {error}. Roll back, or train again."
            ) from error
        return cls(vocabulary, towers.eval(), manifest.ablation, manifest.trained_through, rotation)


def item_columns(catalogue: Catalogue) -> dict[str, pl.Series]:
    return catalogue.items.to_dict()


def no_history(count: int) -> History:
    rows, numbers = np.empty(0, np.int64), np.empty(0, np.float32)
    return History(np.zeros(count + 1, np.int64), rows, rows, numbers, numbers, numbers)


def _without_paths(spec: Spec) -> Spec:
    """A table's address may hold a password, and a release has no use for it."""

    def scrub(content: object) -> object:
        if isinstance(content, list):
            return [scrub(each) for each in content]
        if not isinstance(content, dict):
            return content
        hidden = {"path": "-"} if {"path", "missing"} <= content.keys() else {}
        return {key: scrub(value) for key, value in content.items()} | hidden

    return Spec.model_validate(scrub(spec.model_dump(mode="json")))


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
