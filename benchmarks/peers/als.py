"""implicit's ALS, with the user's vector solved again from their history at every request."""

from functools import partial

import numpy as np
from implicit.cpu.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix

from benchmarks.peers.fitting import Fitted, Scorer, tuned, user_item_counts
from benchmarks.tasks import FeedQuery, Task


def fit(task: Task, seed: int) -> Fitted:
    return tuned(
        task,
        partial(_fit, seed=seed),
        regularization=(10, 0.1, 1, 30, 100, 300, 1000),
        alpha=(10, 1, 3, 30, 100),
        power=(1.0, 0.5),  # A user's count of an item is raised to it.
        factors=(128, 64, 256),
    )


def _fit(task: Task, *, seed: int, power: float, **settings: float) -> Scorer:
    model = AlternatingLeastSquares(**settings, num_threads=1, random_state=seed)
    model.fit(user_item_counts(task).power(power), show_progress=False)

    def score(question: FeedQuery) -> np.ndarray:
        rows, counts = np.unique(question.history, return_counts=True)
        own = csr_matrix((counts**power, rows, [0, len(rows)]), (1, task.items.height), np.float32)
        return model.item_factors @ model.recalculate_user(0, own)

    return score
