"""All that a run has found so far. Each step adds its part, and the report shows the whole."""

from datetime import datetime

from pydantic import BaseModel

from twotower.pipeline.gate.verdict import Verdict
from twotower_features.ingest.reader import DataSummary
from twotower_features.validation.checks import Validation
from twotower_training.evaluation.results import Evaluation
from twotower_training.record import TrainingRecord


class RunRecord(BaseModel):
    name: str
    id: str
    pipeline: str
    started: datetime
    cutoff: datetime | None = None  # Set for a backfill, which sees only the data before it.
    local: bool = False
    accept_changes: bool = False

    data: DataSummary | None = None
    validation: Validation | None = None
    champion: str | None = None  # The version that was live when training began.
    compared: bool = False  # Whether enough sessions were new to the champion to score it too.
    split: datetime | None = None
    training: TrainingRecord | None = None
    evaluation: Evaluation | None = None  # Of "challenger" and, if compared, "champion".
    version: str | None = None
    mlflow_run: tuple[str, str] | None = None  # The experiment's id and the run's.
    snapshot: str | None = None
    verdict: Verdict | None = None
    seconds: dict[str, float] = {}  # For each finished step, in order.
