"""All that a run has found so far. Each step adds its part, and the report shows the whole."""

from datetime import datetime

from pydantic import BaseModel, ValidationError

from twotower.pipeline.gate.verdict import Verdict
from twotower.pipeline.step_results import StepResult
from twotower_core.errors import TwotowerError
from twotower_features.ingest.summary import DataSummary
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
    prepares: str | None = None  # A version that a refresh makes ready to be the champion.

    # The fields of the steps' results.
    data: DataSummary | None = None
    validation: Validation | None = None
    lapsed: list[str] = []
    champion: str | None = None
    compared: bool = False
    doubt: str | None = None
    superseded: bool = False
    split: datetime | None = None
    training: TrainingRecord | None = None
    evaluation: Evaluation | None = None
    version: str | None = None
    mlflow_run: tuple[str, str] | None = None
    snapshot: str | None = None
    verdict: Verdict | None = None
    seconds: dict[str, float] = {}  # For each finished step, in order.

    def add(self, result: StepResult) -> None:
        for name, value in result:
            if name not in StepResult.model_fields:
                setattr(self, name, value)

    def result[AnyResult: StepResult](self, kind: type[AnyResult]) -> AnyResult:
        """What an earlier step returned."""
        try:
            return kind.model_validate(self, from_attributes=True)
        except ValidationError:
            raise TwotowerError(
                f"Run {self.id} skipped a step. Repeat it from `validate`."
            ) from None
