"""Spatial batches: sessions from one period and one neighbourhood, with their negatives.

Shapes: B sessions, C columns (the items in the softmax), T targets (the items really chosen).
"""

from dataclasses import dataclass
from itertools import pairwise
from math import ceil

import numpy as np

from twotower_core.arrays import Floats, Ints
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.model.history_features import HistoryFeatures, HistorySampling
from twotower_core.model.score import distance_basis
from twotower_core.model.vocabulary import Encoded
from twotower_core.ragged import owners_of, take_rows
from twotower_core.reach import reach
from twotower_training import distributed
from twotower_training.examples.blocks import Block
from twotower_training.examples.dataset import BlockPlan, Examples
from twotower_training.logq import Sampler, in_batch_chance, log_q

BATCHES_IN_POOL = 4  # With the largest `training.batch_size`, picks just fit in 16 bits.
OUT_OF_REACH_WEIGHT = 0.01
NEW_WEIGHT = 1.3  # Items new to the user are the harder part, and the one that teaches taste.
MASKED = -1e4


@dataclass(frozen=True, slots=True)
class BatchPlan:
    """The sessions that one batch will hold."""

    block: BlockPlan
    pool: range  # Neighbouring sessions of the block.
    picks: Ints  # A random part of them, counted from the first.

    @property
    def rows(self) -> Ints:
        return self.picks.astype(np.int64) + self.pool.start


@dataclass(frozen=True)
class Batch:
    period: int
    until: int  # The end of the period, or of what may be seen of it.
    dropout: float
    requests: Requests
    contexts: Encoded  # [B]
    habits: HistoryFeatures
    columns: Ints  # [C]: ascending catalogue rows.
    correction: Floats  # [B, C]: -log Q; `MASKED` out of reach; 0 for a session's own targets.
    distance: Floats | None  # [B, scales, C]
    target_session: Ints  # [T]
    target_column: Ints
    target_weight: Floats


def planned(
    examples: Examples, periods: range, size: int, random: np.random.Generator
) -> list[BatchPlan]:
    """This worker's pass over some periods in turn, in shuffled batches of at most `size` sessions.

    Workers take the same number of steps, so one whose share of a block runs out repeats a batch.
    """
    plans = []
    for block in (each for each in examples.blocks if each.period in periods):
        shares = [_pools(sessions, size * BATCHES_IN_POOL) for sessions in block.sessions]
        batches = [
            BatchPlan(block, pool, np.sort(part).astype(np.int16))
            for pool in shares[distributed.rank()]
            for part in np.array_split(random.permutation(len(pool)), ceil(len(pool) / size))
        ]
        steps = max(sum(ceil(len(pool) / size) for pool in pools) for pools in shares)
        plans += [batches[at % len(batches)] for at in random.permutation(steps)]
    return plans


def build(
    examples: Examples,
    plan: BatchPlan,
    until: int,
    random: np.random.Generator,
    dropout: float | None = 0,
) -> Batch:
    """The batch of a plan, with its negatives drawn.

    No event at or after `until` is a target, even in a session that began before it.
    `dropout` hides a share of ids and habits. With None, long histories are not even sampled.
    """
    start, catalogue, block = examples.start, examples.catalogue, examples.block(plan.block)
    period, rows, log = plan.block.period, plan.rows, block.log
    sessions = block.sessions.take(rows)
    requests = sessions.requests
    happened = log.time[sessions.events] < until
    events, session = sessions.events[happened], owners_of(sessions.offsets)[happened]

    sampler = _sampler(examples, period, requests)
    columns = np.union1d(log.item[events], sampler.draw(random))
    column = columns.searchsorted(log.item[events])
    shift = np.zeros(len(columns), np.float32)
    if start.ablation.logq:
        share = _share_of_events(block, plan.pool, until, columns)
        shift -= log_q(in_batch_chance(share, len(events)), sampler.chance(columns))
    near = reach(catalogue, requests, columns)
    correction = np.where(near.mask, shift, np.float32(MASKED))
    correction[session, column] = 0

    history = sessions.history(log, start.signature.model.history if start.ablation.history else 0)
    sampling = None if dropout is None else HistorySampling(columns, dropout, random)
    habits = HistoryFeatures.of(catalogue, requests, block.minute[rows], history, sampling)

    weight = log.weight[events] / (max(start.signature.events.weights.values()) or 1)
    weight /= np.bincount(session)[session]
    pairs = owners_of(habits.offsets) * len(catalogue) + habits.rows
    chosen = session * len(catalogue) + columns[column]
    weight[pairs.searchsorted(chosen) == pairs.searchsorted(chosen, side="right")] *= NEW_WEIGHT
    beyond = ~near.mask[session, column]
    weight[beyond] *= OUT_OF_REACH_WEIGHT
    if near.km is not None:  # The distance of an item that was not on offer should teach nothing.
        near.km[session[beyond], column[beyond]] = np.nan

    return Batch(
        period=period,
        until=min(until, int(examples.timeline.times[period + 1])),
        dropout=dropout or 0,
        requests=requests,
        contexts=block.contexts.take(block.context[rows]),
        habits=habits,
        columns=columns,
        correction=correction,
        distance=None if near.km is None else distance_basis(near.km),
        target_session=session,
        target_column=column,
        target_weight=weight,
    )


def _pools(sessions: int, size: int) -> list[range]:
    """So many sessions in even runs of at most `size`."""
    count = ceil(sessions / size)
    return [range(*ends) for ends in pairwise(sessions * at // count for at in range(count + 1))]


def _share_of_events(block: Block, pool: range, until: int, columns: Ints) -> Floats:
    offsets = block.sessions.offsets
    events = block.sessions.events[offsets[pool.start] : offsets[pool.stop]]
    items = np.sort(block.log.item[events[block.log.time[events] < until]])
    return (items.searchsorted(columns, side="right") - items.searchsorted(columns)) / len(items)


def _sampler(examples: Examples, period: int, requests: Requests) -> Sampler:
    """Over the requests' shelves if they all have one, or else over the cells around them."""
    shelves, cells = examples.catalogue.shelves, examples.catalogue.cells
    if (requests.group != NO_GROUP).all():
        starts = np.unique(shelves.rows[take_rows(shelves.offsets, np.unique(requests.group))[1]])
        stops = starts + 1
    else:
        near = cells.covering(requests.points[::8], requests.max_km[::8])
        near = near if len(near) else np.arange(len(cells.centre))
        starts, stops = cells.offsets[near], cells.offsets[near + 1]
    return Sampler(examples.timeline.sampling[period], starts, stops, examples.settings.negatives)
