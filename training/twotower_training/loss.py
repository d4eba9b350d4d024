"""The sampled softmax loss of one batch. Shapes are those of `batches`."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from twotower_core.arrays import Ints
from twotower_core.model.layers import on_device
from twotower_core.model.repeat import Repeat
from twotower_core.model.towers import Towers
from twotower_core.model.vocabulary import Encoded
from twotower_core.ragged import owners_of
from twotower_training.batches import Batch
from twotower_training.examples.dataset import Examples


@dataclass(frozen=True)
class Forward:
    scores: Tensor  # [B, C]
    table_rows: Tensor  # The distinct rows that both towers read.
    table: Tensor  # A copy of just those, which collects their gradient.


def forward(towers: Towers, examples: Examples, batch: Batch) -> Forward:
    """Score a batch, looking up each of its items and table rows once for both towers."""
    catalogue, habits, width = examples.catalogue, batch.habits, len(batch.columns)
    rows, position = _distinct(np.append(batch.columns, habits.rows))
    items, contexts = examples.items_in(batch.period, rows), batch.contexts
    _hide_ids(items, examples, batch)
    table_rows, tokens = _distinct(np.append(items.tokens, contexts.tokens))
    item_tokens, context_tokens = np.split(tokens, [len(items.tokens)])
    column = position[width:]
    offered = np.flatnonzero(column < width)
    read, popularity, own, cells = on_device(
        towers.table,
        table_rows,
        examples.timeline.popularity[batch.period].take(rows, axis=0),
        offered,
        owners_of(habits.offsets)[offered] * width + column[offered],
    )

    table = towers.table.index_select(0, read).requires_grad_(towers.training)
    points = catalogue.points.take(rows, axis=0) if catalogue.located else None
    vectors, traits = towers.items(table, replace(items, tokens=item_tokens), points, popularity)
    queries, distance, repeat = towers.queries(
        table, replace(contexts, tokens=context_tokens), batch.requests, habits, traits, column
    )
    inner = (queries @ towers.finished(vectors[:width], popularity[:width]).T).view(-1)
    repeat = Repeat(*(part.index_select(0, own) for part in repeat))
    scores = inner.index_add(0, cells, repeat.bonus(inner.index_select(0, cells))).view(-1, width)
    if batch.distance is not None:
        scores = scores + (distance.unsqueeze(1) @ on_device(table, batch.distance)[0]).squeeze(1)
    return Forward(scores, read, table)


def softmax_loss(scores: Tensor, batch: Batch) -> Tensor:
    """The weighted sum of the targets' negative log-likelihoods."""
    correction, session, column, weight = on_device(
        scores, batch.correction, batch.target_session, batch.target_column, batch.target_weight
    )
    return -(scores + correction).log_softmax(1)[session, column] @ weight


def _hide_ids(items: Encoded, examples: Examples, batch: Batch) -> None:
    """Items with no event yet, and a few others, go by content and place, as new ones will."""
    ids = items.offsets[:-1]
    hidden = examples.timeline.first_chosen[items.tokens[ids]] >= batch.until
    if batch.dropout:
        hidden |= torch.rand(len(ids)).numpy() < batch.dropout
    items.weights[ids[hidden]] = 0


def _distinct(values: Ints) -> tuple[Ints, Ints]:
    """The distinct values in the order they first appear, and each value's position among them."""
    index, position = np.arange(len(values)), np.empty(values.max() + 1, np.int64)
    position[values[::-1]] = index[::-1]
    distinct = values.compress(position[values] == index)
    position[distinct] = index[: len(distinct)]
    return distinct, position[values]
