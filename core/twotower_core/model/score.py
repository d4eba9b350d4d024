"""The final score: an inner product, a distance term, and a bonus for the user's own items.

Shapes: B queries, N catalogue rows, C candidates, W columns in a vector.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.ragged import owners_of, take_rows

# The distance term is a weighted sum of `log(1 + km / scale)`: a block, a walk and a ride.
DISTANCE_SCALES_KM = (0.05, 0.6, 8.0)
_SCALES = np.array(DISTANCE_SCALES_KM, np.float32)[:, None]
_LOG_SCALES = np.log(_SCALES)


@dataclass(frozen=True)
class ItemVectors:
    """One release applied to one catalogue and its popularity, in catalogue order."""

    vectors: Floats  # [N, W]
    tower: int  # The leading columns, which come from the item tower. The rest is popularity.
    traits: Floats  # [N, any]: what the query tower reads of an item in a user's history.

    def save(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / "vectors.npy", self.vectors)
        np.save(folder / "tower.npy", self.tower)
        np.save(folder / "traits.npy", self.traits)

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The saved vectors, memory-mapped so that processes share one copy."""
        vectors, traits = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("vectors", "traits")
        )
        return cls(vectors, int(np.load(folder / "tower.npy")), traits)


@dataclass(frozen=True)
class Queries:
    """The query tower's output for some requests."""

    vectors: Floats  # [B, W]
    distance: Floats  # [B, len(DISTANCE_SCALES_KM)]; never positive.
    repeat_offsets: Ints
    repeat_rows: Ints  # Ragged: the distinct items in each query's history, ascending.
    repeat: Floats  # Their bonuses, which may be negative.

    @classmethod
    def of_vectors(cls, vectors: Floats) -> Self:
        """Queries whose score is the inner product alone."""
        distance = np.zeros((len(vectors), len(DISTANCE_SCALES_KM)), np.float32)
        offsets = np.zeros(len(vectors) + 1, np.int64)
        return cls(vectors, distance, offsets, offsets[:0], np.zeros(0, np.float32))

    def __len__(self) -> int:
        return len(self.vectors)

    def take(self, rows: Ints) -> Self:
        offsets, at = take_rows(self.repeat_offsets, rows)
        return type(self)(
            self.vectors[rows], self.distance[rows], offsets, self.repeat_rows[at], self.repeat[at]
        )


@dataclass(frozen=True)
class ScoreParts:
    """The terms that sum to the score, each `[B, C]`."""

    taste: Floats
    popularity: Floats
    distance: Floats
    repeat: Floats


def score(queries: Queries, inner: Floats, km: Floats | None, rows: Ints) -> Floats:
    """`[B, C]` scores of the ascending `rows`, from their inner products with the queries."""
    scores = np.zeros_like(inner) if km is None else distance_term(queries, km)
    scores += inner
    _add_repeat(scores, queries, rows)
    return scores


def score_parts(queries: Queries, items: ItemVectors, km: Floats | None, rows: Ints) -> ScoreParts:
    vectors, tower = items.vectors[rows], items.tower
    taste = queries.vectors[:, :tower] @ vectors[:, :tower].T
    popularity = queries.vectors[:, tower:] @ vectors[:, tower:].T
    distance = np.zeros_like(taste) if km is None else distance_term(queries, km)
    repeat = np.zeros_like(taste)
    _add_repeat(repeat, queries, rows)
    return ScoreParts(taste, popularity, distance, repeat)


def distance_basis(km: Floats) -> Floats:
    """`log(scale + km)`, from `[B, C]` to `[B, scales, C]`. An unknown distance counts as none."""
    basis: Floats = np.fmax(km, 0)[:, None, :] + _SCALES
    return np.log(basis, out=basis)


def locate(offsets: Ints, values: Ints, rows: Ints) -> tuple[Ints, Ints, Bools]:
    """Where ragged catalogue rows fall in a `[B, C]` block, and which of them are in it at all."""
    columns = np.minimum(rows.searchsorted(values), len(rows) - 1)
    found = rows[columns] == values
    return owners_of(offsets)[found], columns[found], found


def distance_term(queries: Queries, km: Floats) -> Floats:
    """`[B, C]`: what each distance adds to the score."""
    term: Floats = (queries.distance[:, None, :] @ distance_basis(km))[:, 0]
    term -= queries.distance @ _LOG_SCALES
    return term


def _add_repeat(scores: Floats, queries: Queries, rows: Ints) -> None:
    if len(rows):
        query, column, found = locate(queries.repeat_offsets, queries.repeat_rows, rows)
        scores[query, column] += queries.repeat[found]
