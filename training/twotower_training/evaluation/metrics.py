"""Recall, NDCG and business metrics, from each relevant item's rank in its session's feed."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from twotower_core.arrays import Floats, Ints
from twotower_core.ragged import owners_of
from twotower_core.ranking import Feeds
from twotower_training.evaluation.ground_truth import GroundTruth
from twotower_training.evaluation.results import CURVE, CUTS, SHOWN, Business

DEPTH = max(CUTS)

_GAIN = 1 / np.log2(np.arange(DEPTH + 1) + 2)
_IDEAL = np.append(0, _GAIN.cumsum())


@dataclass(frozen=True)
class Ranks:
    """Where one method ranked the relevant items, and what it showed first."""

    place: Ints  # For each relevant item: 0 is the top, and `DEPTH` is not in the feed.
    shown: Ints  # The rows at the top of all the feeds, and their distances.
    shown_km: Floats

    @classmethod
    def of(cls, feeds: Feeds, answers: GroundTruth) -> Self:
        session = owners_of(feeds.offsets)
        place = np.arange(len(session)) - feeds.offsets[session]
        offered, wanted = (session << 32) + feeds.rows, (answers.session << 32) + answers.item
        answer = np.minimum(wanted.searchsorted(offered), len(wanted) - 1)
        hit = (wanted[answer] == offered) & (place < DEPTH)
        places = np.full(len(wanted), DEPTH)
        places[answer[hit]] = place[hit]
        return cls(places, feeds.rows[place < SHOWN], feeds.km[place < SHOWN])

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        return cls(
            np.concatenate([part.place for part in parts]),
            np.concatenate([part.shown for part in parts]),
            np.concatenate([part.shown_km for part in parts]),
        )


def by_session(session: Ints, place: Ints) -> Floats:
    """`[distinct sessions, METRICS]`, from some relevant items' sessions and ranks."""
    _, session, answers = np.unique(session, return_inverse=True, return_counts=True)
    recall = [np.bincount(session, place < k) / answers for k in CUTS]
    ndcg = [
        np.bincount(session, _GAIN[place] * (place < k)) / _IDEAL[np.minimum(answers, k)]
        for k in CUTS
    ]
    return np.stack(recall + ndcg, axis=1)


def recall_curve(session: Ints, place: Ints) -> dict[int, float]:
    share = 1 / np.bincount(session)[session]
    return {k: float(share[place < k].sum() / share.sum()) for k in CURVE}


def business(ranks: Ranks, value: Floats, items: int) -> Business:
    km = ranks.shown_km[~np.isnan(ranks.shown_km)]
    captured = value[ranks.place < SHOWN].sum()
    return Business(
        value_captured=float(captured / value.sum()) if value.any() else None,
        coverage=len(np.unique(ranks.shown)) / items,
        mean_km=float(km.mean(dtype=float)) if len(km) else None,
    )
