"""Making an index's lists, and measuring how many of their items a search must visit.

Within a shortlist a search is exact, so the measuring needs no Milvus.
"""

from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from twotower_core.arrays import Ints
from twotower_core.data.catalogue import Catalogue
from twotower_core.data.clock import DAY
from twotower_core.data.market import Market, ShardedMarket
from twotower_core.data.request_batch import Requests
from twotower_core.data.shelves import NO_GROUP
from twotower_core.model.score import ItemVectors, Queries, distance_term
from twotower_core.ranking import Feeds, rank, rank_by
from twotower_core.reach import count_candidates
from twotower_core.release import Release
from twotower_serving.index import clustering
from twotower_serving.index.clustering import Metric
from twotower_serving.index.cosine import Cosine
from twotower_serving.index.lists import MANY_ITEMS, MEASURED_K, Eligible, Lists

TARGET_OVERLAP = 0.995  # On the sample, so that other requests get at least 0.99.

_USERS, _REQUESTS, _FEWEST_REQUESTS = 2000, 500, 20
_LEAST_EFFORT, _STEPS_TO_DOUBLE = 1000, 4
_LARGEST_SHARE = 0.25  # Of the candidates. Past this, scoring them all is as quick.
_PLACE_WEIGHT = 3.0  # A list should be small beside a delivery radius, and beside a score's range.


@dataclass(frozen=True)
class _Sample:
    requests: Requests
    queries: Queries
    excluded: tuple[Ints, Ints]  # Ragged.


def feed_lists(
    release: Release, catalogue: Catalogue, items: ItemVectors, market: ShardedMarket | None
) -> Lists:
    """Lists for feeds, fitted to a market's recent requests. Without any, searches are exact."""
    sample = None
    if market and len(catalogue) > MANY_ITEMS:
        sample = _crowded_requests(release, catalogue, items, market)
    if sample is None:
        return exact_lists(catalogue, items)
    per_km = 0.0
    if catalogue.located:
        first_km = -distance_term(sample.queries, np.ones((len(sample.queries), 1), np.float32))
        per_km = _PLACE_WEIGHT * float(
            np.max([first_km.mean(), 1 / np.median(catalogue.radius_km), 1e-3])
        )
    metric = Metric(items.vectors.__getitem__, sample.queries.vectors, per_km)
    asked = sample.requests, sample.queries, MEASURED_K
    exact = rank(catalogue, items, *asked, available=catalogue.available, excluded=sample.excluded)
    return _with_effort(clustering.by_place_and_score(catalogue, metric), catalogue, sample, exact)


def exact_lists(catalogue: Catalogue, items: ItemVectors) -> Lists:
    """Lists by place alone, which narrow an exact search."""
    no_queries = np.zeros((1, items.vectors.shape[1]), np.float32)
    return clustering.by_place(catalogue, Metric(items.vectors.__getitem__, no_queries))


def neighbour_lists(catalogue: Catalogue, cosine: Cosine, time: int) -> Lists | None:
    """Lists for finding the items like an item, or None where there are too few to need any."""
    if len(catalogue) <= MANY_ITEMS:
        return None
    rows = np.random.default_rng(0).choice(len(catalogue), _REQUESTS)
    nowhere, unlimited = np.full(len(rows), np.nan), np.full(len(rows), np.inf)
    times, groups = np.full(len(rows), time), np.full(len(rows), NO_GROUP)
    requests = Requests(times, nowhere, nowhere, unlimited, groups, {})
    sample = _Sample(requests, cosine.queries(rows), (np.arange(len(rows) + 1), rows))
    catalogue, directions = replace(catalogue, hours=None), sample.queries.vectors
    exact = rank_by(
        lambda at, rows, _: cosine.between(directions[at], rows),
        catalogue,
        sample.requests,
        MEASURED_K,
        available=catalogue.available,
        excluded=sample.excluded,
    )
    lists = clustering.by_score(catalogue, Metric(cosine.directions, directions))
    return _with_effort(lists, catalogue, sample, exact)


def _crowded_requests(
    release: Release, catalogue: Catalogue, items: ItemVectors, market: ShardedMarket
) -> _Sample | None:
    """Recent sessions that have many candidates, asking for new items only, which is harder."""
    dataset, rng = market.sample.dataset, np.random.default_rng(0)
    users = dataset.events["user"].unique(maintain_order=True)
    users = users.sample(min(_USERS, len(users)), seed=0)
    events = dataset.events.filter(pl.col("user").is_in(users.implode()))
    events = events.filter(pl.col("item").is_in(catalogue.ids.implode()))
    if events.is_empty():
        return None
    some = Market(market.spec, replace(dataset, events=events), market)
    newer_half = np.arange(len(some.sessions) // 2, len(some.sessions))
    sessions = some.sessions.take(rng.permutation(newer_half)[:_REQUESTS])
    requests = replace(sessions.requests, group=np.full(len(sessions), NO_GROUP))
    history = sessions.history(some.log, release.signature.model.history)
    history = replace(history, item=catalogue.rows(some.catalogue.ids.gather(history.item)))
    queries = release.embed_queries(catalogue, items, requests, history)

    # Whole weeks later the same items are open, and today's are listed.
    requests = replace(requests, time=market.end + (requests.time - market.end) % (7 * DAY))
    crowded = np.flatnonzero(_candidates(catalogue, requests) > MANY_ITEMS)
    if len(crowded) < _FEWEST_REQUESTS:
        return None
    queries = queries.take(crowded)
    return _Sample(requests.take(crowded), queries, (queries.repeat_offsets, queries.repeat_rows))


def _with_effort(lists: Lists, catalogue: Catalogue, sample: _Sample, exact: Feeds) -> Lists:
    """The lists with the least effort that reaches the target, or none if no small one does."""
    barred = np.split(sample.excluded[1], sample.excluded[0][1:-1])
    missed = [
        (Eligible(catalogue, sample.requests.take(at), catalogue.available, excluded), at, best)
        for at, excluded, best in zip(
            _singly(sample.requests), barred, np.split(exact.rows, exact.offsets[1:-1]), strict=True
        )
    ]
    most = _LARGEST_SHARE * _candidates(catalogue, sample.requests).mean()
    effort = float(_LEAST_EFFORT)
    while effort <= most:
        trial, remaining = replace(lists, effort=round(effort)), []
        for eligible, at, best in missed:  # What a smaller effort found, this one finds too.
            found = trial.shortlist(eligible, sample.queries.take(at), MEASURED_K).rows
            if len(left := best[~np.isin(best, found)]):
                remaining.append((eligible, at, left))
        missed = remaining
        overlap = 1 - sum(len(left) for *_, left in missed) / max(len(exact.rows), 1)
        if overlap >= TARGET_OVERLAP:
            return replace(trial, overlap=overlap)
        effort *= 2 ** (1 / _STEPS_TO_DOUBLE)
    return lists


def _candidates(catalogue: Catalogue, requests: Requests) -> Ints:
    return np.array([count_candidates(catalogue, requests.take(at)) for at in _singly(requests)])


def _singly(requests: Requests) -> Ints:
    return np.arange(len(requests))[:, None]
