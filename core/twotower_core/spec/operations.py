"""The spec's settings for judging, releasing and serving models."""

from typing import Literal

from pydantic import Field, field_validator

from twotower_core.strict import StrictModel

SearchMode = Literal["milvus", "memory"]


class EvaluationSettings(StrictModel):
    holdout: float = Field(default=0.1, gt=0, le=0.5)
    """The share of the newest sessions that is held out for scoring."""
    sessions: int = Field(default=10_000, ge=1)
    """The most held-out sessions to score, evenly spread over the window."""


class Gate(StrictModel):
    approval: Literal["automatic", "manual"] = "automatic"
    """With `manual`, a model that passes waits for `twotower promote`."""
    min_sessions: int = Field(default=200, ge=1)
    """The fewest sessions on which two models are compared, overall or in one area."""
    confidence: float = Field(default=0.95, gt=0.5, lt=1)
    """How sure the gate must be before it calls a model worse."""


class Serving(StrictModel):
    search: SearchMode = "milvus"
    """Where candidates come from."""
    log: bool = False
    """Record every answer in Parquet files."""
    log_days: int | None = Field(default=None, ge=1)
    """Days of the served log to keep. By default all are kept."""
    publish_embeddings: bool = True
    """Publish user and item vectors as Feast features and Parquet files."""


class Schedule(StrictModel):
    features: str | None = "@hourly"
    """When new data is validated and materialized: a cron line, or null for on demand only."""
    refresh: str | None = "@daily"
    """When the index takes in the current catalogue."""
    retrain: str | None = "@weekly"
    """When a challenger is trained."""
    publish: str | None = "*/2 * * * *"
    """When the published vectors catch up with an alias that was moved in MLflow."""

    @field_validator("*")
    @classmethod
    def _cron(cls, line: str | None) -> str | None:
        from croniter import croniter

        if line is not None and not croniter.is_valid(line):
            raise ValueError(f"`{line}` is not a cron line, such as `0 3 * * 1` or `@daily`")
        return line
