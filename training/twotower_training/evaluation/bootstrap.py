"""Confidence intervals. One user's sessions are alike, so it is users that are resampled."""

import numpy as np
import polars as pl

from twotower_core.arrays import Floats, Ints
from twotower_training.evaluation.results import CONFIDENCE, METRICS, Interval

_RESAMPLES = (1000, 20_000)
_IN_EACH_TAIL = 5  # High confidence takes more resamples, so that each bound rests on this many.
_AT_ONCE = 50


def intervals(users: Ints | pl.Series, values: Floats, confidence: float) -> list[Interval]:
    """The mean of each column of `[sessions, columns]`. The same input gives the same bounds."""
    user = pl.Series(users).rank("dense").cast(pl.Int64).to_numpy() - 1
    sessions = np.bincount(user)
    count = len(sessions)
    sums = np.stack([np.bincount(user, column) for column in values.T], axis=1)

    tail = (1 - confidence) / 2
    resamples = int(np.clip(_IN_EACH_TAIL / tail, *_RESAMPLES))
    random = np.random.default_rng(0)
    means = []
    for _ in range(resamples // _AT_ONCE):
        drawn = random.integers(count, size=(_AT_ONCE, count))
        drawn += count * np.arange(_AT_ONCE)[:, None]
        times = np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(float)
        means.append(times @ sums / (times @ sessions)[:, None])
    lows, highs = np.quantile(np.concatenate(means), [tail, 1 - tail], axis=0)
    return [
        Interval(mean=mean, low=low, high=high)
        for mean, low, high in zip(values.mean(axis=0), lows, highs, strict=True)
    ]


def mean_outcomes(outcomes: pl.DataFrame, less: pl.DataFrame | None = None) -> dict[str, Interval]:
    """Each metric's mean over a method's sessions, or its lead over another's on the same ones."""
    values = outcomes.select(METRICS) - (0 if less is None else less.select(METRICS))
    found = intervals(outcomes["user"], values.to_numpy(), CONFIDENCE)
    return dict(zip(METRICS, found, strict=True))


def paired_interval(
    users: Ints | pl.Series, a: Floats | pl.Series, b: Floats | pl.Series, confidence: float
) -> Interval:
    """The mean of `a - b`, two methods' outcomes on the same sessions, of which there are some."""
    difference = np.asarray(a, float) - np.asarray(b, float)
    return intervals(users, difference[:, None], confidence)[0]
