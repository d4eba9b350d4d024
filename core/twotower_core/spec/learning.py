"""The spec's settings for the model and its training."""

from typing import Annotated, Literal

from pydantic import Field

from twotower_core.strict import StrictModel

Similarity = Literal["dot", "cosine", "euclidean", "hadamard"]
Device = Literal["auto", "cpu", "cuda"]
ImportPath = Annotated[str, Field(pattern=r"^[\w.]+:[\w.]+$")]


class Model(StrictModel):
    dimensions: int = Field(default=96, ge=2, le=1024)
    """The size of a tower's vector."""
    similarity: Similarity = "cosine"
    """How a query's vector is compared with an item's."""
    history: int = Field(default=1500, ge=1, le=100_000)
    """How many of a user's newest events the query tower reads."""
    text_model: str | None = None
    """A sentence-transformers model, by name or folder, for item text and search text."""
    encoders: dict[str, ImportPath] = Field(default_factory=dict)
    """Your own encoders: a feature such as `item.photo`, and a `module:function` for it."""


class Training(StrictModel):
    seed: int = Field(default=0, ge=0)
    """The seed of all randomness in training."""
    workers: int = Field(default=1, ge=1)
    """How many Ray Train workers share the work."""
    device: Device = "auto"
    """What to train on. `auto` takes GPUs if every worker can have one and the log is large."""
    sessions: int = Field(default=3_000_000, ge=1)
    """About the most sessions to learn from on each side of the split. Others count as history."""
    warm_start: bool = False
    """Start a retrain from the champion's weights."""
    learning_rate: float = Field(default=0.004, gt=0, le=1)
    """Adam's rate for the networks, at the start of a pass."""
    embedding_learning_rate: float = Field(default=0.07, gt=0, le=10)
    """Adagrad's rate for the embedding table, at the start of a pass."""
    passes: int | None = Field(default=None, ge=1)
    """How many times to go through the log. Left out, training stops when a pass gains little."""
    negatives: int = Field(default=768, ge=1, le=65_536)
    """How many items are drawn as negatives for a batch, beside those that its sessions chose."""
    batch_size: int | None = Field(default=None, ge=1, le=8192)
    """The most sessions in one worker's batch. Left out, 32 to 256 by the size of the log."""
