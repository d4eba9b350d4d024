"""The two towers.

Shapes: B requests, N items, P habits, D dimensions, W columns in a finished vector.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from twotower_core.arrays import Floats, Ints
from twotower_core.data.request_batch import Requests
from twotower_core.geo.distance import EARTH_RADIUS_KM
from twotower_core.model.history_features import REQUEST_FEATURES, HistoryFeatures
from twotower_core.model.layers import on_device, starting_at, sum_bags, unit
from twotower_core.model.popularity import COUNTS, RHYTHMS, waves
from twotower_core.model.repeat import HEADS, HIDDEN, KERNELS, Repeat, RepeatScorer
from twotower_core.model.score import DISTANCE_SCALES_KM
from twotower_core.model.vocabulary import Encoded
from twotower_core.ragged import owners_of
from twotower_core.release_manifest import Ablation
from twotower_core.spec.learning import Model

STATE = 64
INVERSE_TEMPERATURE = 5.0  # Where learning starts: each query has its own.
ROW_LENGTH = 1.1
PLACE_SCALES_KM = (0.3, 20)

# The query tower's outputs that go through a softplus: 1 / temperature, and two sets of weights.
_POSITIVE = [1, COUNTS, len(DISTANCE_SCALES_KM)]
_EACH_HEAD = np.arange(HEADS)[:, None]


class HistoryItems(NamedTuple):
    """What the query tower reads of the items in a history."""

    taste: Tensor  # [N, D]: with a shared table, the item tower's own output.
    item_bias: Tensor  # [N, HIDDEN]


class Towers(nn.Module):
    """The item tower and the query tower, which share one embedding table.

    The table is passed to each call, so that training can pass only the rows of one step.
    """

    table: Tensor
    evidence: Tensor  # Each row's squared gradients so far: the more, the less it moves.
    frequencies: Tensor
    phases: Tensor

    def __init__(self, model: Model, ablation: Ablation, rows: int, dense: int) -> None:
        super().__init__()
        size = self.dimensions = model.dimensions
        self.similarity = model.similarity
        self.tower = size + (model.similarity == "euclidean")
        self.copies = 1 if ablation.shared_table else 2
        columns = self.copies * size

        per_km = 1 / torch.tensor(np.geomspace(*PLACE_SCALES_KM, size))
        self.register_buffer("frequencies", torch.randn(3, size) * EARTH_RADIUS_KM * per_km)
        self.register_buffer("phases", torch.rand(size, dtype=torch.float64) * 2 * torch.pi)
        self.item_place = nn.Parameter(torch.full((size,), (2 / size) ** 0.5))
        self.query_place = nn.Parameter(torch.full((size,), (2 / size) ** 0.5))
        self.origin = nn.Parameter(torch.randn(columns) * 0.1 / size**0.5)
        self.hadamard = nn.Parameter(torch.ones(size))

        self.habits = RepeatScorer(size)  # Stored weights are named after these attributes.
        self.state = nn.Linear(len(REQUEST_FEATURES) + len(KERNELS) + size, STATE + HIDDEN)
        self.mix = nn.Linear(HEADS * size + STATE, 2 * size)
        start = [0] * size + [1 / HEADS] * HEADS + [1] * RHYTHMS
        start += [INVERSE_TEMPERATURE] + [-2] * COUNTS + [-0.5] * len(DISTANCE_SCALES_KM)
        self.out = starting_at(start, 2 * size + STATE, 0.1)

        # Drawn last, so that everything above starts the same whatever the data.
        self.dense = nn.Parameter(torch.randn(dense, columns) / size**0.5)
        self.register_buffer("table", torch.randn(rows, columns) * ROW_LENGTH / size**0.5)
        self.register_buffer("evidence", torch.zeros(rows))

    def items(
        self, table: Tensor, encoded: Encoded, points: Floats | None, popularity: Tensor
    ) -> tuple[Tensor, HistoryItems]:
        """The item tower: `[N, D]` vectors from ids, content and places."""
        content = self._content(table, encoded) + self.origin
        content = content.view(-1, self.copies, self.dimensions)
        if points is not None:
            content = content.addcmul(self._place(points)[:, None], self.item_place)
        if self.similarity == "cosine":
            content = unit(content)
        vectors, taste = (content.squeeze(1),) * 2 if self.copies == 1 else content.unbind(1)
        return vectors, HistoryItems(taste, self.habits.item_bias(taste, popularity))

    def finished(self, vectors: Tensor, popularity: Tensor) -> Tensor:
        """`[N, W]`: the item tower's vectors, with the other columns of the inner product."""
        length = [vectors.square().sum(1, keepdim=True)] if self.similarity == "euclidean" else []
        return torch.cat([vectors, *length, popularity], 1)

    def queries(
        self,
        table: Tensor,
        context: Encoded,
        requests: Requests,
        habits: HistoryFeatures,
        traits: HistoryItems,
        rows: Ints,
    ) -> tuple[Tensor, Tensor, Repeat]:
        """The query tower: `[B, W]` vectors, and what the distance and repeat terms need.

        `rows` says where each habit's item is in `traits`.
        """
        request, features, owner, item, clock = on_device(
            table,
            habits.per_request,
            habits.per_habit,
            owners_of(habits.offsets),
            rows,
            waves(requests.time),
        )
        content = self._content(table, context)[:, : self.dimensions]
        counts, totals = self.habits.counts(habits)
        state = self.state(torch.cat([request, totals, content], 1))
        state, request_bias = state.split_with_sizes([STATE, HIDDEN], 1)
        state = state.relu()

        bias = request_bias.index_select(0, owner).add_(traits.item_bias.index_select(0, item))
        repeat, logits = self.habits.score(features, counts, bias)
        tastes = _pool(traits.taste, rows, logits, habits)

        mixed = self.mix(torch.cat([tastes.flatten(1), state], 1)).relu_()
        out = self.out(torch.cat([mixed, state], 1))
        sizes = [self.dimensions, HEADS, RHYTHMS, sum(_POSITIVE)]
        shift, gates, rhythm, positive = out.split_with_sizes(sizes, 1)
        inverse_temperature, popular, distance = F.softplus(positive).split_with_sizes(_POSITIVE, 1)
        vectors = (gates.unsqueeze(2) * tastes).sum(1) + content + shift
        if not np.isnan(requests.lat).all():
            vectors = vectors.addcmul(self._place(requests.points), self.query_place)
        vectors = torch.cat(
            [self.compared(vectors) * inverse_temperature, popular, rhythm * clock], 1
        )
        return vectors, -distance, repeat

    def compared(self, queries: Tensor) -> Tensor:
        """The vectors whose inner products with finished items are the chosen similarity."""
        match self.similarity:
            case "dot":
                return queries
            case "cosine":
                return unit(queries)
            case "hadamard":
                return queries * self.hadamard
            case "euclidean":  # -|q - i|² / 2, but for the query's own length, which ranks nothing.
                return F.pad(queries, (0, 1), value=-0.5)

    def _content(self, table: Tensor, encoded: Encoded) -> Tensor:
        content = sum_bags(
            table, *on_device(table, encoded.tokens, encoded.offsets, encoded.weights)
        )
        if encoded.dense.size:
            content = content + on_device(table, encoded.dense)[0] @ self.dense
        return content

    def _place(self, points: Floats) -> Tensor:
        """Random Fourier features: the inner product of two falls with the distance between."""
        angles = self.phases.addmm(on_device(self.phases, points)[0], self.frequencies)
        return angles.cos_().float().nan_to_num_()


def _pool(taste: Tensor, rows: Ints, logits: Tensor, habits: HistoryFeatures) -> Tensor:
    """`[B, HEADS, D]`: for each head, the mean of the history's items under its attention."""
    count = len(habits.pooled)
    starts = habits.pooled.searchsorted(habits.offsets[:-1]) + count * _EACH_HEAD
    pooled, sample_weight, items, offsets = on_device(
        taste,
        habits.pooled,
        habits.sample_weight,
        np.concatenate([rows[habits.pooled]] * HEADS),
        np.append(starts, HEADS * count),
    )
    attention = (logits.index_select(1, pooled).clamp(max=20).exp() * sample_weight).view(-1)
    total = torch.segment_reduce(attention, "sum", offsets=offsets, unsafe=True)
    means = sum_bags(taste, items, offsets, attention) / (total + 1e-4).unsqueeze(1)
    return means.view(HEADS, -1, taste.shape[1]).transpose(0, 1)
