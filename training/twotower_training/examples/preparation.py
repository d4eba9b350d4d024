"""From a market to its examples, shard by shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from math import ceil
from pathlib import Path

import numpy as np
import polars as pl
import torch

from twotower_core.arrays import Ints
from twotower_core.data.clock import EPOCH, to_datetime
from twotower_core.data.feature_log import NEVER
from twotower_core.data.market import Market, ShardedMarket
from twotower_core.data.request_batch import Requests
from twotower_core.data.sessions import Sessions
from twotower_core.data.trained_inputs import TrainedInputs
from twotower_core.data.user_limits import fair_share, thinned
from twotower_core.errors import InputError
from twotower_core.model.history_features import local_minute
from twotower_core.model.popularity import HALF_LIVES_DAYS, Popularity
from twotower_core.model.towers import Towers
from twotower_core.model.vocabulary import ITEM_ID, USER_ID, Vocabulary
from twotower_core.release import Release
from twotower_core.release_manifest import Ablation
from twotower_core.runtime.files import atomic
from twotower_core.runtime.storage import Storage
from twotower_training.examples.blocks import Block, arrays_of, concatenated
from twotower_training.examples.dataset import PARTS, Part, Timeline

PERIODS = 14  # Before the split. The last is the slice that decides when to stop.
LATER_PERIODS = 2
SAMPLING_POWER = 0.5  # Negatives are drawn by this power of their recent popularity.
ID_LENGTH = 0.1  # An id's row starts shorter than a feature's, so content leads at first.

_RECENT_EVENTS = HALF_LIVES_DAYS.index(60)  # The column of popularity that negatives go by.
_SESSIONS_SURVEYED = 1_000_000  # The vocabulary is that of about so many at most.


@dataclass(frozen=True)
class _Selection:
    times: Ints  # When each period begins, and the last ends.
    later_share: float  # Of the sessions from the split on, those that are learned from.
    surveyed_share: float  # Of those that are learned from before it.


@dataclass(frozen=True)
class _Survey:
    """What the vocabulary and the start need to know of a shard, or of all."""

    requests: Requests  # Of some sessions that are learned from before the split.
    users: Ints  # Theirs, by numbers that no other shard has.
    first_chosen: Ints  # For each catalogue row, the time of its first event.


def prepare(
    market: ShardedMarket,
    split: int,
    folder: Path,
    *,
    parts: Storage | None = None,
    warm_start: Release | None = None,
    ablation: Ablation = Ablation(),  # noqa: B008
) -> None:
    """Write what `loop.train` needs. Nothing about the time before `split` depends on the rest.

    The sessions go to `parts` if that is given, so that a cluster can write and read them.
    """
    spec, catalogue = market.spec, market.catalogue
    if warm_start and (warm_start.signature.model, warm_start.ablation) != (spec.model, ablation):
        warm_start = None
    selection = _select(market, split)
    times, survey = selection.times, _survey_all(market, split, selection, ablation)
    items, item_version = _item_versions(market.sample, times[:-1].tolist())
    early_items = (
        items if item_version is None else items[np.unique(item_version[times[:-1] < split])]
    )
    seen = early_items.to_dict() | dict(survey.requests.columns)
    _require_feast_values(market, seen, split)
    earlier = warm_start.vocabulary if warm_start else None
    vocabulary = Vocabulary.fit(spec.signature, seen, survey.users, earlier)
    inputs = TrainedInputs.of(catalogue, survey.requests, seen)
    first_chosen = survey.first_chosen[catalogue.rows(vocabulary.known[ITEM_ID])]
    del survey, seen

    with atomic(folder) as draft:
        draft.mkdir()
        storage = parts or Storage(str(draft / PARTS))
        write = partial(_write_parts, storage, split, selection, vocabulary, inputs, ablation)
        np.save(draft / "parts.npy", [part for each in market.map(write) for part in each])
        timeline = _timeline(market, times, split, first_chosen)
        seed = spec.training.seed
        _start(vocabulary, inputs, ablation, timeline, split, seed, warm_start).save(
            draft / "start"
        )
        (draft / "training.json").write_text(spec.training.model_dump_json())
        catalogue.items.write_parquet(draft / "items.parquet")
        if item_version is not None:
            np.save(draft / "item_version.npy", item_version)
        encoded = vocabulary.encode(items.to_dict(), items.height)
        for name, holder in (("items", encoded), ("timeline", timeline)):
            (draft / name).mkdir()
            for key, array in arrays_of(holder).items():
                np.save(draft / name / f"{key}.npy", array)


def _targets(market: Market, split: int, selection: _Selection | None = None) -> Sessions:
    """The sessions to learn from, with no user over a fair share on either side of the split."""
    sessions = market.counted_sessions
    time = sessions.requests.time
    # A visit can start before the split and open a session after it, with a new search or shelf.
    early = (time < split) & (market.log.time[sessions.events[sessions.offsets[:-1]]] < split)
    sides = np.flatnonzero(early), np.flatnonzero(time >= split)
    later: Ints
    before, later = (side[fair_share(sessions.user[side])] for side in sides)
    if selection:
        before = before[time[before] >= selection.times[0]]
        later = thinned(later, ceil(len(later) * selection.later_share))
    kept = np.append(before, later)
    return sessions if len(kept) == len(sessions) else sessions.take(kept)


def _select(market: ShardedMarket, split: int) -> _Selection:
    """The periods and the sessions that `training.sessions` allows, as the sample tells."""
    time = _targets(market.sample, split).requests.time
    before = int(time.searchsorted(split))
    most = market.spec.training.sessions * market.sample_share
    if before < 2:
        raise InputError(
            "There is too little data to train on: under two sessions before the split."
        )
    first = before - int(np.clip(most, 2, before))
    if first and time[first - 1] < time[before - 2]:  # Sessions at one time stay together.
        first = int(time.searchsorted(time[first - 1], side="right"))
    earlier = time[first + np.arange(PERIODS) * (before - first) // PERIODS]
    later = time[before:][:: (len(time) - before) // LATER_PERIODS + 1][1:]
    return _Selection(
        times=np.concatenate([np.unique(earlier), [split], later, [max(market.end, split)]]),
        later_share=min(most / max(len(time) - before, 1), 1),
        surveyed_share=min(_SESSIONS_SURVEYED * market.sample_share / (before - first), 1),
    )


def _survey_all(
    market: ShardedMarket, split: int, selection: _Selection, ablation: Ablation
) -> _Survey:
    first_chosen, requests, users = np.full(len(market.catalogue), NEVER), [], []
    for each in market.map(partial(_survey, split, selection, ablation)):
        np.minimum(first_chosen, each.first_chosen, out=first_chosen)
        requests.append(each.requests)
        users.append(each.users)
    columns = {
        name: pl.concat(each.columns[name] for each in requests) for name in requests[0].columns
    }
    return _Survey(
        replace(concatenated(requests), columns=columns), np.concatenate(users), first_chosen
    )


def _survey(split: int, selection: _Selection, ablation: Ablation, shard: Market) -> _Survey:
    sessions = _targets(shard, split, selection)
    before = int(sessions.requests.time.searchsorted(split))
    sessions = sessions.take(thinned(np.arange(before), ceil(before * selection.surveyed_share)))
    first_chosen = np.full(len(shard.catalogue), NEVER)
    np.minimum.at(first_chosen, shard.log.item, shard.log.time)
    requests = replace(sessions.requests, columns=_columns(shard, sessions, ablation))
    return _Survey(requests, (shard.shard << 32) + sessions.user, first_chosen)


def _write_parts(
    storage: Storage,
    split: int,
    selection: _Selection,
    vocabulary: Vocabulary,
    inputs: TrainedInputs,
    ablation: Ablation,
    shard: Market,
) -> list[Part]:
    spec, sessions = shard.spec, _targets(shard, split, selection)
    if not len(sessions):
        return []
    contexts, context = _distinct(inputs.known(_columns(shard, sessions, ablation)), len(sessions))
    # The times stay unmasked, so that sessions stay on their side of the split.
    requests = replace(inputs.requests(sessions.requests), time=sessions.requests.time, columns={})
    whole = Block(
        shard.log,
        replace(sessions, requests=requests),
        vocabulary.encode(contexts, int(context.max()) + 1),
        context,
        local_minute(requests, spec.timezone).astype(np.int16),
    )
    parts = []
    for period, (first, last) in enumerate(pairwise(requests.time.searchsorted(selection.times))):
        by_user = first + sessions.user[first:last].argsort(kind="stable")
        shares = np.array_split(by_user, spec.training.workers) if len(by_user) else []
        for worker, rows in enumerate(shares):
            # Every worker takes every step, so one for whom no session is left repeats the last.
            block = whole.part(rows if len(rows) else by_user[-1:], spec.model.history)
            part = Part(period, shard.shard, worker, len(block.sessions), len(block.log.item))
            storage.write(part.name, block.to_bytes(), durable=False)
            parts.append(part)
    return parts


def _columns(shard: Market, sessions: Sessions, ablation: Ablation) -> dict[str, pl.Series]:
    columns = dict(sessions.requests.columns)
    if not ablation.history:
        columns[USER_ID] = shard.log.user_ids.gather(sessions.user)
    return columns


def _distinct(columns: Mapping[str, pl.Series], count: int) -> tuple[dict[str, pl.Series], Ints]:
    """The distinct rows of some columns, and each row's position among them."""
    if not columns:
        return {}, np.zeros(count, np.int32)
    frame = pl.DataFrame(dict(columns)).with_row_index("row")
    first = frame.select(pl.col("row").first().over(list(columns))).to_series().to_numpy()
    rows, position = np.unique(first, return_inverse=True)
    return frame[rows].to_dict(), position.astype(np.int32)


def _item_versions(market: Market, times: Sequence[int]) -> tuple[pl.DataFrame, Ints | None]:
    """The items' distinct rows at some times, and if they can vary, `[times, items]` positions."""
    items, names = market.catalogue.items, list(market.spec.signature.items.feast_columns)
    if not names:
        return items, None
    past = pl.concat(
        market.catalogue_at(time).items.select(names).with_row_index("item") for time in times
    )
    versions, position = _distinct(past.to_dict(), past.height)
    rows = items[versions["item"]].with_columns(versions[name] for name in names)
    return rows, position.reshape(len(times), -1)


def _require_feast_values(market: ShardedMarket, seen: Mapping[str, pl.Series], split: int) -> None:
    for name in market.spec.signature.feast_columns:
        if not seen[name].count():
            raise InputError(
                f"The Feast feature `{name.partition('.')[2]}` has no value for any session before "
                f"{to_datetime(split):%Y-%m-%d %H:%M} UTC, where the held-out window begins, so "
                "the model cannot learn from it. Leave it out until it has more history."
            )


def _timeline(market: ShardedMarket, times: Ints, split: int, first_chosen: Ints) -> Timeline:
    series = Popularity.over_time(market, times[:-1].tolist())
    popularity = np.stack([each.columns for each in series])
    weights = np.exp(SAMPLING_POWER * popularity[:, :, _RECENT_EVENTS], dtype=np.float64)
    return Timeline(
        times=times,
        split=np.array(times.searchsorted(split)),
        popularity=popularity,
        sampling=np.pad(weights.cumsum(axis=1), ((0, 0), (1, 0))),
        first_chosen=first_chosen,
    )


def _start(
    vocabulary: Vocabulary,
    inputs: TrainedInputs,
    ablation: Ablation,
    timeline: Timeline,
    split: int,
    seed: int,
    warm: Release | None,
) -> Release:
    with torch.random.fork_rng([]):
        torch.manual_seed(seed)
        towers = Towers(vocabulary.signature.model, ablation, vocabulary.rows, vocabulary.width)
    towers.table[torch.from_numpy(np.flatnonzero(timeline.first_chosen >= split))] = 0
    towers.table[: len(timeline.first_chosen)] *= ID_LENGTH
    if warm:
        here, there = vocabulary.rows_in(warm.vocabulary)
        towers.table[here] = warm.towers.table[there]
        towers.evidence[here] = warm.towers.evidence[there]
        weights = warm.towers.state_dict() | {"table": towers.table, "evidence": towers.evidence}
        if list(warm.vocabulary.cached) != list(vocabulary.cached):
            weights["dense"] = towers.dense
        towers.load_state_dict(weights)
    rotation = np.eye(towers.dimensions, dtype=np.float32)
    return Release(
        vocabulary, towers, inputs, ablation, warm.trained_through if warm else EPOCH, rotation
    )
