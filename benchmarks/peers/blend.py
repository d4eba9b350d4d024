"""A softmax regression over counted signals, with weights fitted on the validation window."""

import time

import numpy as np
import polars as pl
from scipy.optimize import minimize
from scipy.sparse import csr_matrix, diags

from benchmarks.peers.fitting import Fitted, user_item_counts
from benchmarks.peers.rules import decayed_counts
from benchmarks.tasks import DAY, FeedQuery, Task

QUESTIONS = 3000
SAMPLED = 500  # About this many items that are neither answers nor the user's own stand for all.
HOUR = DAY // 24


class Signals:
    """Item statistics from a task's past events, combined with one question's history."""

    def __init__(self, task: Task) -> None:
        self.items = items = task.items.height
        row, second = task.past["row"].to_numpy(), task.past["second"].to_numpy()
        counts = np.bincount(row, minlength=items)
        recent = np.bincount(row, np.exp2((second - second.max()) / (14 * DAY)), items)
        had = user_item_counts(task).sign()
        users = np.asarray(had.sum(axis=0)).ravel()
        self.popularity = np.log1p([counts, recent, users]).astype(np.float32)
        self.repurchase = np.log((counts - users + 0.5) / (users + 1))

        hourly = np.bincount(second % DAY // HOUR * items + row, minlength=24 * items)
        hourly = hourly.reshape(24, items)
        hourly = (np.roll(hourly, 1, 0) + 2 * hourly + np.roll(hourly, -1, 0)) / 4
        usual = hourly.sum(axis=1, keepdims=True) / hourly.sum() + 1e-6
        self.hourly = np.log((hourly + 8 * usual) / (counts + 8) / usual)

        steps = task.past.select("row", last=pl.col("row").shift().over("user_id")).drop_nulls()
        self.transitions = csr_matrix(
            (np.ones(steps.height), (steps["last"], steps["row"])), (items, items)
        )
        per_user = 1 / np.sqrt(np.asarray(had.sum(axis=1)).ravel())
        self.tastes = (diags(per_user) @ had @ diags(1 / np.sqrt(users + 1))).tocsr()

    def __call__(self, question: FeedQuery) -> np.ndarray:
        """`[signals, items]`"""
        history, age = question.history, question.second - question.history_seconds
        own = [decayed_counts(question, days, self.items) for days in (1, 7, 30, 180)]
        is_own = own[-1] > 0
        same_hour = np.exp(8 * (np.cos(2 * np.pi * age / DAY) - 1))
        is_last = np.bincount(history[-1:], minlength=self.items)
        follows = np.log1p(np.asarray(self.transitions[history[-1:]].sum(axis=0)).ravel())
        alike = self.tastes.T @ (self.tastes @ is_own) ** 2
        signals = [
            *np.log1p(own, dtype=np.float32),
            is_own,
            np.log1p(np.bincount(history, same_hour, self.items)),
            *self.popularity,
            is_own * self.popularity[0],
            is_own * self.repurchase,
            self.hourly[question.second % DAY // HOUR],
            ~is_own * np.log1p(alike / (alike[question.reach].mean() + 1e-12)),
        ]
        lately = [is_last, follows * ~is_own, follows * is_own]
        if question.km is not None:
            log_km = np.log(question.km + 0.1)
            lately += [log_km, log_km * is_own, question.km]
        gap = age[-1] if len(age) else np.inf
        for fresh in (1.0, np.exp(-gap / HOUR), np.exp(-gap / (12 * HOUR))):
            signals += [fresh * signal for signal in lately]
        return np.array(signals, np.float32)


def fit(task: Task, seed: int) -> Fitted:
    started = time.process_time()
    weights = _regress(task.validation, np.random.default_rng(seed))
    signals = Signals(task)
    return Fitted(lambda question: weights @ signals(question), time.process_time() - started, {})


def _regress(task: Task, random: np.random.Generator) -> np.ndarray:
    signals = Signals(task)
    appeal = np.exp(0.75 * signals.popularity[0])
    blocks = []
    for question, answers in task.questions(QUESTIONS):
        chance = np.zeros(task.items.height)
        chance[question.reach] = SAMPLED * appeal[question.reach] / appeal[question.reach].sum()
        chance[np.intersect1d(np.append(question.history, answers), question.reach)] = 1
        rows = np.flatnonzero(random.random(len(chance)) < chance)
        target = np.isin(rows, answers) / len(answers)
        blocks.append((signals(question)[:, rows], -np.log(chance[rows].clip(max=1)), target))
    sizes = [len(target) for *_, target in blocks]
    starts = np.cumsum([0, *sizes[:-1]])
    x, correction, target = (np.concatenate(part, axis=-1) for part in zip(*blocks, strict=True))

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        logits = weights.astype(np.float32) @ x + correction
        logits -= np.repeat(np.maximum.reduceat(logits, starts), sizes)
        logits -= np.repeat(np.log(np.add.reduceat(np.exp(logits), starts)), sizes)
        gradient = x @ (np.exp(logits) - target).astype(np.float32)
        return -target @ logits + weights @ weights / 2, gradient + weights

    found = minimize(loss, np.zeros(len(x)), jac=True, method="L-BFGS-B", options={"maxiter": 150})
    return found.x.astype(np.float32)
