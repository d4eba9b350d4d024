"""What the peers have in common: a score for every item, and a validation window to choose by."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from benchmarks.tasks import FeedQuery, K, Method, Task

VALIDATION_QUESTIONS = 1500

Scorer = Callable[[FeedQuery], np.ndarray]


@dataclass(frozen=True)
class Fitted:
    scorer: Scorer
    cpu_seconds: float  # Of one training with the chosen settings; the search is not counted.
    settings: dict[str, Any]


def feeds_by(scorer: Scorer) -> Method:
    def feed(question: FeedQuery, only_new: bool) -> np.ndarray:
        rows = question.rows(only_new)
        scores = scorer(question)[rows]
        best = np.argpartition(-scores, K)[:K] if len(rows) > K else np.arange(len(rows))
        return rows[best[np.argsort(-scores[best], kind="stable")]]

    return feed


def validation_recall(task: Task, scorer: Scorer) -> float:
    """The mean of recall at 10 and at 100, for a scorer fitted on `task.validation`."""
    outcomes = task.validation.measure(feeds_by(scorer), VALIDATION_QUESTIONS)
    return (outcomes["recall@10"].mean() + outcomes["recall@100"].mean()) / 2


def tuned(task: Task, fit: Callable[..., Scorer], **choices: Sequence[Any]) -> Fitted:
    """Change one setting at a time, from the first of each, until none gains on validation."""

    @cache
    def recall(**settings: Any) -> float:
        return validation_recall(task, fit(task.validation, **settings))

    settings, before = {name: values[0] for name, values in choices.items()}, None
    while settings != before:
        before = dict(settings)
        for name, values in choices.items():
            settings[name] = max(values, key=lambda value: recall(**settings | {name: value}))
    started = time.process_time()
    scorer = fit(task, **settings)
    return Fitted(scorer, time.process_time() - started, settings)


def user_item_counts(task: Task) -> csr_matrix:
    user = task.past["user_id"].rank("dense").to_numpy().astype(int) - 1
    entries = np.ones(len(user), np.float32), (user, task.past["row"].to_numpy())
    return csr_matrix(entries, shape=(user.max() + 1, task.items.height))
