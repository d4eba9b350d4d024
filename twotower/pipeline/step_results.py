"""What steps return. A later step takes one as a parameter, and the run's record keeps them all."""

from datetime import datetime

from pydantic import BaseModel

from twotower.pipeline.gate.verdict import Verdict
from twotower_features.ingest.summary import DataSummary
from twotower_features.validation.checks import Validation
from twotower_training.evaluation.results import Evaluation
from twotower_training.record import TrainingRecord


class StepResult(BaseModel, frozen=True):
    summary: str = ""  # A line for people, and then one for each thing that deserves a look.


class Validated(StepResult, frozen=True):
    data: DataSummary
    validation: Validation
    lapsed: list[str]  # Versions out of service that the tables can no longer be read for.


class Trained(StepResult, frozen=True):
    champion: str | None  # The version that was live when training began.
    compared: bool  # Whether the champion, or its twin, is scored too.
    doubt: str | None  # Why the gate cannot prove the challenger, if it cannot.
    superseded: bool  # Whether this is a backfill with no data that the champion lacks.
    split: datetime
    training: TrainingRecord


class Evaluated(StepResult, frozen=True):
    evaluation: Evaluation  # Of "challenger" and, if compared, "champion".


class Registered(StepResult, frozen=True):
    version: str
    mlflow_run: tuple[str, str]  # The experiment's id and the run's.


class Indexed(StepResult, frozen=True):
    snapshot: str


class Judged(StepResult, frozen=True):
    verdict: Verdict
