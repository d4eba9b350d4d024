"""What a comparison of settings found, as plain data."""

from datetime import datetime

from pydantic import BaseModel

from twotower_training.evaluation.results import Interval


class Trial(BaseModel, frozen=True):
    name: str
    settings: dict[str, object]  # The keys of `model` and `training`.
    cpu_seconds: float  # Of training.
    error: str | None  # Why training failed. It then has no figures.
    metrics: dict[str, Interval]
    lead: dict[str, Interval]  # Over the first trial, session by session.
    mlflow_run: str = ""


class Trials(BaseModel, frozen=True):
    since: datetime  # The start of the held-out window.
    sessions: int
    experiment: str  # In MLflow.
    trials: list[Trial]  # The first is the baseline.
