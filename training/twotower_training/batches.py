"""Spatial batches: sessions from one period and one neighbourhood, with their negatives.

Shapes: B sessions, C columns (the items in the softmax), T targets (the items really chosen).
"""

from dataclasses import dataclass

import numpy as np

from twotower_core.arrays import Floats, Ints
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.model.history_features import HistoryFeatures, HistorySampling
from twotower_core.model.score import distance_basis
from twotower_core.ragged import owners_of, take_rows
from twotower_core.reach import reach
from twotower_training.examples import Examples
from twotower_training.logq import Sampler, in_batch_chance, log_q

BATCHES_IN_POOL = 4
NEGATIVES = 768
OUT_OF_REACH_WEIGHT = 0.01
NEW_WEIGHT = 1.3  # Items new to the user are the harder part, and the one that teaches taste.
MASKED = -1e4


@dataclass(frozen=True)
class BatchPlan:
    """The sessions that one batch will hold."""

    period: int
    pool: Ints  # Neighbouring sessions.
    rows: Ints  # A random part of them.


@dataclass(frozen=True)
class Batch:
    period: int
    until: int  # The end of the period, or of what may be seen of it.
    dropout: float
    requests: Requests
    context: Ints  # [B]: rows of `Examples.contexts`.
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
    """One pass over some periods in turn, in shuffled batches of at most `size` sessions."""
    timeline, plans = examples.timeline, []
    for period in periods:
        sessions = timeline.order[timeline.starts[period] : timeline.starts[period + 1]]
        batches = [
            BatchPlan(period, pool, pool[np.sort(part)])
            for pool in _split(sessions, size * BATCHES_IN_POOL)
            for part in _split(random.permutation(len(pool)), size)
        ]
        plans += [batches[at] for at in random.permutation(len(batches))]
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
    start, catalogue, log = examples.start, examples.catalogue, examples.log
    sessions = examples.sessions.take(plan.rows)
    requests = sessions.requests
    happened = log.time[sessions.events] < until
    events, session = sessions.events[happened], owners_of(sessions.offsets)[happened]

    sampler = _sampler(examples, plan.period, requests)
    columns = np.union1d(log.item[events], sampler.draw(random))
    column = columns.searchsorted(log.item[events])
    shift = np.zeros(len(columns), np.float32)
    if start.ablation.logq:
        share = _share_of_events(examples, plan.pool, until, columns)
        shift -= log_q(in_batch_chance(share, len(events)), sampler.chance(columns))
    near = reach(catalogue, requests, columns)
    correction = np.where(near.mask, shift, np.float32(MASKED))
    correction[session, column] = 0

    history = sessions.history(log, start.signature.model.history if start.ablation.history else 0)
    sampling = None if dropout is None else HistorySampling(columns, dropout, random)
    habits = HistoryFeatures.of(
        catalogue, requests, examples.timeline.minute[plan.rows], history, sampling
    )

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
        period=plan.period,
        until=min(until, int(examples.timeline.times[plan.period + 1])),
        dropout=dropout or 0,
        requests=requests,
        context=examples.context[plan.rows],
        habits=habits,
        columns=columns,
        correction=correction,
        distance=None if near.km is None else distance_basis(near.km),
        target_session=session,
        target_column=column,
        target_weight=weight,
    )


def _split(rows: Ints, size: int) -> list[Ints]:
    return np.array_split(rows, -(-len(rows) // size)) if len(rows) else []


def _share_of_events(examples: Examples, pool: Ints, until: int, columns: Ints) -> Floats:
    events = examples.sessions.events[take_rows(examples.sessions.offsets, pool)[1]]
    items = np.sort(examples.log.item[events[examples.log.time[events] < until]])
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
    return Sampler(examples.timeline.sampling[period], starts, stops, NEGATIVES)
