"""Popular nearby, and the reorder rule: one's own items by decayed count, then popular nearby."""

import numpy as np

from benchmarks.peers.fitting import Fitted, Scorer, tuned
from benchmarks.tasks import DAY, FeedQuery, Task


def fit_popular(task: Task, seed: int) -> Fitted:
    return tuned(task, _popular)


def fit_reorder(task: Task, seed: int) -> Fitted:
    return tuned(task, _reorder, half_life_days=(30, 3, 7, 14, 60, 120, 240))


def decayed_counts(question: FeedQuery, half_life_days: float, items: int) -> np.ndarray:
    age = question.second - question.history_seconds
    return np.bincount(question.history, np.exp2(-age / (half_life_days * DAY)), items)


def _popular(task: Task) -> Scorer:
    popularity = np.log1p(np.bincount(task.past["row"], minlength=task.items.height))

    def score(question: FeedQuery) -> np.ndarray:
        return popularity if question.km is None else popularity - 1.5 * np.log(question.km + 0.2)

    return score


def _reorder(task: Task, half_life_days: float) -> Scorer:
    popular = _popular(task)

    def score(question: FeedQuery) -> np.ndarray:
        own = decayed_counts(question, half_life_days, task.items.height)
        return np.where(own > 0, 1000 + np.log(own + 1e-300), popular(question))

    return score
