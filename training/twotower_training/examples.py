"""Everything that training reads, as a folder of arrays that each worker maps into memory.

Sessions are cut by time into periods. All of a period's sessions see the popularity of the days
before it began, so none sees the future, and the model learns to live with stale counts. They see
items' Feast features as of that moment too, since a batch shares one vector for each item.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
import torch
from numpy.typing import NDArray

from twotower_core.arrays import Floats, Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import EPOCH, to_datetime
from twotower_core.data.event_log import EventLog
from twotower_core.data.feature_log import NEVER
from twotower_core.data.market import Market
from twotower_core.data.request_batch import Requests
from twotower_core.data.sessions import Sessions
from twotower_core.data.trained_inputs import TrainedInputs
from twotower_core.data.user_limits import fair_share
from twotower_core.errors import InputError
from twotower_core.geo.cells import spatial_order
from twotower_core.model.history_features import local_minute
from twotower_core.model.popularity import HALF_LIVES_DAYS, Popularity
from twotower_core.model.towers import Towers
from twotower_core.model.vocabulary import ITEM_ID, USER_ID, Encoded, Vocabulary
from twotower_core.release import Release
from twotower_core.release_manifest import Ablation
from twotower_core.runtime.files import atomic
from twotower_core.spec.learning import Training

PERIODS = 14  # Before the split. The last is the slice that decides when to stop.
LATER_PERIODS = 2
SAMPLING_POWER = 0.5  # Negatives are drawn by this power of their recent popularity.
ID_LENGTH = 0.1  # An id's row starts shorter than a feature's, so content leads at first.

_RECENT_EVENTS = HALF_LIVES_DAYS.index(60)  # The column of popularity that negatives go by.


@dataclass(frozen=True)
class Timeline:
    starts: Ints  # [periods + 1]: each period's first session.
    times: Ints  # [periods + 1]: when each begins. The split is among them, and the log's end last.
    split: Ints  # One number: the first period from the split on.
    order: Ints  # The sessions by period, shelf and place, so that neighbours are adjacent.
    minute: Ints  # Each session's local time.
    popularity: Floats  # [periods, items, columns]
    sampling: Floats  # [periods, items + 1]: running totals of the items' weights as negatives.
    first_chosen: Ints  # For the table's first rows, which are items' ids: the first event's time.


@dataclass(frozen=True)
class Examples:
    start: Release  # Untrained, or warm.
    settings: Training
    catalogue: Catalogue
    log: EventLog
    sessions: Sessions
    items: Encoded  # One for each item, or with Feast features each of its distinct versions.
    item_version: Ints | None  # With those, [periods, items]: each item's row among them.
    contexts: Encoded  # The distinct ones.
    context: Ints  # Each session's row among them.
    timeline: Timeline

    @classmethod
    def load(cls, folder: Path) -> Self:
        def read(name: str) -> dict[str, Any]:
            paths = (folder / name).glob("*.npy")
            return {path.stem: np.asarray(np.load(path, mmap_mode="c")) for path in paths}

        start = Release.load(folder / "start")
        items = pl.read_parquet(folder / "items.parquet", glob=False)
        versions = folder / "item_version.npy"
        return cls(
            start=start,
            settings=Training.model_validate_json((folder / "training.json").read_bytes()),
            catalogue=start.inputs.catalogue(Catalogue.of(items, start.signature.timezone)),
            log=EventLog(user_ids=pl.Series(dtype=pl.String), **read("log")),
            sessions=Sessions(Requests(**read("requests"), columns={}), **read("sessions")),
            items=Encoded(**read("items")),
            item_version=np.load(versions, mmap_mode="r") if versions.exists() else None,
            contexts=Encoded(**read("contexts")),
            context=np.load(folder / "context.npy", mmap_mode="r"),
            timeline=Timeline(**read("timeline")),
        )

    def items_in(self, period: int, rows: Ints) -> Encoded:
        """The features of some catalogue rows, as a period's sessions see them."""
        versions = self.item_version
        return self.items.take(rows if versions is None else versions[period].take(rows))


def prepare(
    market: Market,
    split: int,
    folder: Path,
    *,
    warm_start: Release | None = None,
    ablation: Ablation = Ablation(),  # noqa: B008
) -> None:
    """Write what `loop.train` needs. Nothing about the time before `split` depends on the rest."""
    catalogue, sessions = market.catalogue, _targets(market, split)
    before = int(sessions.requests.time.searchsorted(split))
    if before < 2:
        raise InputError(
            "There is too little data to train on: under two sessions before the split."
        )

    if warm_start and (warm_start.signature.model, warm_start.ablation) != (
        market.spec.model,
        ablation,
    ):
        warm_start = None
    columns = dict(sessions.requests.columns)
    if not ablation.history:
        columns[USER_ID] = market.log.user_ids.gather(sessions.user)
    times = _period_times(market, sessions.requests, split)
    items, item_version = _item_versions(market, times[:-1].tolist())
    early_items = (
        items if item_version is None else items[np.unique(item_version[times[:-1] < split])]
    )
    seen = early_items.to_dict() | {name: column[:before] for name, column in columns.items()}
    _require_feast_values(market, seen, split)
    earlier = warm_start.vocabulary if warm_start else None
    vocabulary = Vocabulary.fit(market.spec.signature, seen, sessions.user[:before], earlier)
    inputs = TrainedInputs.of(
        catalogue, replace(sessions.requests, columns={}).take(np.arange(before)), seen
    )
    masked = replace(inputs.requests(sessions.requests), time=sessions.requests.time)
    sessions = replace(sessions, requests=masked)  # Sessions stay on their side of the split.
    contexts, context = _distinct(inputs.known(columns), len(sessions))
    timeline = _timeline(market, sessions.requests, times, split, vocabulary, ablation)

    with atomic(folder) as draft:
        draft.mkdir()
        settings = market.spec.training
        start = _start(vocabulary, inputs, ablation, timeline, split, settings.seed, warm_start)
        start.save(draft / "start")
        (draft / "training.json").write_text(settings.model_dump_json())
        catalogue.items.write_parquet(draft / "items.parquet")
        np.save(draft / "context.npy", context)
        if item_version is not None:
            np.save(draft / "item_version.npy", item_version)
        parts = {
            "log": market.log,
            "sessions": sessions,
            "requests": sessions.requests,
            "items": vocabulary.encode(items.to_dict(), items.height),
            "contexts": vocabulary.encode(contexts, int(context.max()) + 1),
            "timeline": timeline,
        }
        for name, part in parts.items():
            _save_arrays(part, draft / name)


def _targets(market: Market, split: int) -> Sessions:
    """The sessions to learn from, with no user over a fair share on either side of the split."""
    sessions = market.counted_sessions
    early = sessions.requests.time < split
    # A visit can start before the split and open a session after it, with a new search or shelf.
    opened_early = market.log.time[sessions.events[sessions.offsets[:-1]]] < split
    sides = np.flatnonzero(early & opened_early), np.flatnonzero(~early)
    kept = np.concatenate([side[fair_share(sessions.user[side])] for side in sides])
    return sessions if len(kept) == len(sessions) else sessions.take(kept)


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


def _require_feast_values(market: Market, seen: Mapping[str, pl.Series], split: int) -> None:
    for name in market.spec.signature.feast_columns:
        if not seen[name].count():
            raise InputError(
                f"The Feast feature `{name.partition('.')[2]}` has no value for any session before "
                f"{to_datetime(split):%Y-%m-%d %H:%M} UTC, where the held-out window begins, so "
                "the model cannot learn from it. Leave it out until it has more history."
            )


def _period_times(market: Market, requests: Requests, split: int) -> Ints:
    """When each period begins, and the last ends."""
    before, count = requests.time.searchsorted(split), len(requests)
    earlier = requests.time[np.arange(PERIODS) * before // PERIODS]
    later = requests.time[before:][:: (count - before) // LATER_PERIODS + 1][1:]
    return np.concatenate([np.unique(earlier), [split], later, [max(market.end, split)]])


def _timeline(
    market: Market,
    requests: Requests,
    times: Ints,
    split: int,
    vocabulary: Vocabulary,
    ablation: Ablation,
) -> Timeline:
    starts = requests.time.searchsorted(times)

    random = np.random.default_rng(market.spec.training.seed)
    order = []
    for first, last in pairwise(starts):
        rows = first + random.permutation(last - first)
        if ablation.spatial_batches and len(rows):
            rows = rows[spatial_order(requests.points[rows])[0]]
            rows = rows[requests.group[rows].argsort(kind="stable")]
        order.append(rows)

    series = Popularity.over_time(market, times[:-1].tolist())
    popularity = np.stack([each.columns for each in series])
    weights = np.exp(SAMPLING_POWER * popularity[:, :, _RECENT_EVENTS], dtype=np.float64)
    first_chosen = np.full(len(market.catalogue), NEVER)
    np.minimum.at(first_chosen, market.log.item, market.log.time)
    return Timeline(
        starts=starts,
        times=times,
        split=np.array(times.searchsorted(split)),
        order=np.concatenate(order),
        minute=local_minute(requests, market.spec.timezone).astype(np.int16),
        popularity=popularity,
        sampling=np.pad(weights.cumsum(axis=1), ((0, 0), (1, 0))),
        first_chosen=first_chosen[market.catalogue.rows(vocabulary.known[ITEM_ID])],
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
    towers.table[np.flatnonzero(timeline.first_chosen >= split)] = 0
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


def _save_arrays(part: Any, folder: Path) -> None:
    folder.mkdir()
    for field in fields(part):
        array: NDArray[Any] = getattr(part, field.name)
        if isinstance(array, np.ndarray):
            np.save(folder / f"{field.name}.npy", array)
