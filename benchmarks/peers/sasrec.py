"""RecTools' SASRec with a full softmax, trained for the number of epochs that validation chose."""

import time

import numpy as np
import pandas as pd
import polars as pl
import torch
from pytorch_lightning import seed_everything
from rectools import Columns
from rectools.dataset import Dataset
from rectools.models import SASRecModel

from benchmarks.peers.fitting import Fitted, Scorer, validation_recall
from benchmarks.tasks import FeedQuery, Task

SETTINGS = {"n_factors": 64, "n_blocks": 2, "n_heads": 2, "session_max_len": 50, "lr": 0.003}
EPOCHS_AT_ONCE = 3
PATIENCE = 3


def fit(task: Task, seed: int) -> Fitted:
    seed_everything(seed)
    model, dataset = SASRecModel(**SETTINGS), _dataset(task.validation)
    recalls: list[float] = []
    while not recalls or len(recalls) - np.argmax(recalls) <= PATIENCE:
        model.fit_partial(dataset, EPOCHS_AT_ONCE, EPOCHS_AT_ONCE)
        recalls.append(validation_recall(task, _scorer(task, model)))
        print(f"epoch {EPOCHS_AT_ONCE * len(recalls)}: {recalls[-1]:.4f}", flush=True)

    settings = SETTINGS | {"epochs": EPOCHS_AT_ONCE * (int(np.argmax(recalls)) + 1)}
    started = time.process_time()
    model = SASRecModel(**settings).fit(_dataset(task))
    return Fitted(_scorer(task, model), time.process_time() - started, settings)


def _dataset(task: Task) -> Dataset:
    """RecTools learns from each user's last window only, so every window is made a user."""
    newer = pl.int_range(pl.len()).reverse().over("user_id")
    window = newer // (SETTINGS["session_max_len"] + 1)
    events = task.past.select(
        pl.format("{}/{}", "user_id", window).alias(Columns.User),
        pl.col("row").alias(Columns.Item),
        pl.lit(1.0).alias(Columns.Weight),
        pl.col("time").dt.replace_time_zone(None).alias(Columns.Datetime),
    )
    return Dataset.construct(pd.DataFrame({column.name: column.to_numpy() for column in events}))


@torch.no_grad()
def _scorer(task: Task, model: SASRecModel) -> Scorer:
    network, length = model.torch_model.eval(), SETTINGS["session_max_len"]
    vectors = network.item_model.get_all_embeddings()
    rows = model.data_preparator.item_id_map.external_ids[1:].astype(int)  # Token 0 is padding.
    token = np.zeros(task.items.height, np.int64)
    token[rows] = np.arange(1, len(rows) + 1)

    @torch.no_grad()
    def score(question: FeedQuery) -> np.ndarray:
        tokens = token[question.history]
        tokens = np.append(np.zeros(length, np.int64), tokens[tokens > 0])[-length:]
        user = network.encode_sessions({"x": torch.from_numpy(tokens)[None]}, vectors)[0, -1]
        return np.where(token > 0, (vectors @ user).numpy()[token], -np.inf)

    return score
