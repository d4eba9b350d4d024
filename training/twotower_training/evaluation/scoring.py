"""Score releases and rules on the same held-out sessions, among the items in each one's reach."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from types import MappingProxyType

import numpy as np
import polars as pl

from twotower_core.arrays import Bools, Floats, Ints
from twotower_core.data.areas import areas_at
from twotower_core.data.clock import to_datetime, to_micros
from twotower_core.data.dataset import TIME
from twotower_core.data.market import Market
from twotower_core.data.sessions import Sessions
from twotower_core.errors import TwotowerError
from twotower_core.model.popularity import Popularity
from twotower_core.ranking import Feeds, inner_products, rank, rank_by
from twotower_core.release import Release
from twotower_core.runtime.progress import Progress, unwatched
from twotower_training.evaluation.across_signatures import inputs_of
from twotower_training.evaluation.baselines.rules import Rules
from twotower_training.evaluation.bootstrap import intervals
from twotower_training.evaluation.ground_truth import GroundTruth
from twotower_training.evaluation.metrics import DEPTH, Ranks, business, by_session, recall_curve
from twotower_training.evaluation.results import (
    CONFIDENCE,
    METRICS,
    Evaluation,
    Slice,
    similarity_alone,
)
from twotower_training.evaluation.splitting import scorable

_SESSIONS_AT_ONCE = 2048
_AREAS_SHOWN = 20

# Gives the feeds of some named methods. It may read each session's history, never its events.
Recommender = Callable[[Sessions], Mapping[str, Feeds]]


@dataclass(frozen=True)
class ScoredMethods:
    # By method. All have one row a session, in one order: `user`, `time`, `area` and `METRICS`.
    outcomes: dict[str, pl.DataFrame]
    summary: Evaluation


def evaluate(
    market: Market,
    split: int,
    releases: Mapping[str, Release],
    progress: Progress = unwatched,
    others: Sequence[Recommender] = (),
    own_markets: Mapping[str, Market] = MappingProxyType({}),
) -> ScoredMethods:
    """Score releases (also by similarity alone), the rules and any `others`, from `split` on.

    The sessions are those of the market's users, who may be a part of a larger one.
    `own_markets` has the same users as read for each release with another signature.
    """
    for name, release in releases.items():
        if to_micros(release.trained_through) > split:
            raise TwotowerError(
                f"`{name}` has learned from events up to {release.trained_through:%Y-%m-%d %H:%M}, "
                f"so it cannot be scored on sessions from {to_datetime(split):%Y-%m-%d %H:%M} on."
            )
    models = [
        recommender_of(market, split, name, release, own=own_markets.get(name))
        for name, release in releases.items()
    ]
    return score_methods(market, split, [*models, Rules(market, split), *others], progress)


def outcomes_of(
    market: Market, split: int, release: Release, own: Market | None = None
) -> pl.DataFrame:
    """One release's outcomes, like `evaluate`'s but whether or not it has seen the answers."""
    sessions, area = _by_area(market, split)
    recommend = recommender_of(market, split, "", release, alone=False, own=own)
    ranks = _place_answers(market, sessions, [recommend], unwatched)
    return _outcomes(market, sessions, area, GroundTruth.of(market, sessions), ranks[""])


def recommender_of(
    market: Market,
    split: int,
    name: str,
    release: Release,
    *,
    alone: bool = True,
    own: Market | None = None,
) -> Recommender:
    """A release as served, with its items as at `split`; with `alone`, its similarity too.

    The release reads its inputs from its `own` market, if that is given. Reach is `market`'s.
    """
    catalogue, source = market.catalogue, own or market
    items = release.embed_items(source.catalogue_at(split), Popularity.of(source.whole, split))
    towers = np.ascontiguousarray(items.vectors[:, : items.tower])

    def recommend(sessions: Sessions) -> dict[str, Feeds]:
        # Only the ablation with a table of user ids reads this column.
        user = {"user": market.log.user_ids.gather(sessions.user)}
        columns, history = inputs_of(sessions, market, source, release.signature.model.history)
        requests = replace(sessions.requests, columns={**columns, **user})
        queries = release.embed_queries(catalogue, items, requests, history)

        def similarity(at: Ints, rows: Ints, km: Floats | None) -> Floats:
            return inner_products(queries.vectors[at, : items.tower], towers, rows)

        feeds = {name: rank(catalogue, items, requests, queries, DEPTH)}
        if alone:
            feeds[similarity_alone(name)] = rank_by(similarity, catalogue, requests, DEPTH)
        return feeds

    return recommend


def score_methods(
    market: Market, split: int, recommenders: Sequence[Recommender], progress: Progress = unwatched
) -> ScoredMethods:
    """Score any methods on the sessions held out from `split` on."""
    sessions, area = _by_area(market, split)
    ranks = _place_answers(market, sessions, recommenders, progress)
    truth = GroundTruth.of(market, sessions)

    def figures(among: Bools) -> Slice:
        session = truth.session[among]
        user = sessions.user[np.unique(session)]
        values = np.hstack([by_session(session, each.place[among]) for each in ranks.values()])
        found = iter(intervals(user, values, CONFIDENCE))
        metrics = {name: {metric: next(found) for metric in METRICS} for name in ranks}
        return Slice(sessions=len(user), users=len(np.unique(user)), metrics=metrics)

    sizes = area.value_counts().sort("count", "area", descending=[True, False])
    largest = sizes["area"].head(_AREAS_SHOWN if sizes.height > 1 else 0)
    slices = _slices(market, split, sessions, truth)
    summary = Evaluation(
        since=to_datetime(split),
        confidence=CONFIDENCE,
        overall=figures(np.ones(len(truth.item), bool)),
        slices={name: figures(among) for name, among in slices.items() if among.any()},
        areas={name: figures((area == name).to_numpy()[truth.session]) for name in largest},
        business={
            name: business(each, truth.value, len(market.catalogue)) for name, each in ranks.items()
        },
        curves={name: recall_curve(truth.session, each.place) for name, each in ranks.items()},
    )
    outcomes = {
        name: _outcomes(market, sessions, area, truth, each) for name, each in ranks.items()
    }
    return ScoredMethods(outcomes, summary)


def _by_area(market: Market, split: int) -> tuple[Sessions, pl.Series]:
    """The held-out sessions with neighbours together, which ranks fastest, and their areas."""
    sessions = scorable(market, split)
    area = areas_at(market.catalogue, sessions.requests.points)
    order = np.argsort(area.rank("dense").to_numpy(), kind="stable")
    return sessions.take(order), area.gather(order)


def _outcomes(
    market: Market, sessions: Sessions, area: pl.Series, truth: GroundTruth, ranks: Ranks
) -> pl.DataFrame:
    metrics = dict(zip(METRICS, by_session(truth.session, ranks.place).T, strict=True))
    user, time = market.log.user_ids.gather(sessions.user), pl.Series(sessions.requests.time)
    return pl.DataFrame({"user": user, "time": time.cast(TIME), "area": area} | metrics)


def _place_answers(
    market: Market, sessions: Sessions, recommenders: Sequence[Recommender], progress: Progress
) -> dict[str, Ranks]:
    parts = defaultdict(list)
    for start in range(0, len(sessions), _SESSIONS_AT_ONCE):
        progress(start, len(sessions), "scoring held-out sessions")
        some = sessions.take(np.arange(start, min(start + _SESSIONS_AT_ONCE, len(sessions))))
        truth = GroundTruth.of(market, some)
        for recommend in recommenders:
            for name, feeds in recommend(some).items():
                parts[name].append(Ranks.of(feeds, truth))
    progress(len(sessions), len(sessions), "scoring held-out sessions")
    return {name: Ranks.joined(each) for name, each in parts.items()}


def _slices(market: Market, split: int, sessions: Sessions, truth: GroundTruth) -> dict[str, Bools]:
    log = market.log
    repeat = truth.repeats(market, sessions)
    known = reduce(np.logical_or, market.whole.map(partial(_chosen_before, split)))
    return {
        "repeat": repeat,
        "new": ~repeat,
        "cold user": (sessions.history_end == log.offsets[sessions.user])[truth.session],
        "cold item": ~known[truth.item],
    }


def _chosen_before(split: int, shard: Market) -> Bools:
    log = shard.log
    return np.bincount(log.item[log.time < split], minlength=len(shard.catalogue)) > 0
