"""What an evaluation found, as plain data for reports, MLflow and the terminal."""

from datetime import datetime

from pydantic import BaseModel

CUTS = (10, 100, 500)
CURVE = (1, 2, 3, 5, 10, 20, 30, 50, 100, 200, 300, 500)
METRICS = tuple(f"{measure}@{k}" for measure in ("recall", "ndcg") for k in CUTS)
CONFIDENCE = 0.95
SHOWN = 10  # Business metrics describe this many items of each feed.

OURS = "twotower"
RETRAINED = "twotower, retrained"
DEEPMF = "DeepMF per area"
POPULAR = "popular nearby"
REORDER = "reorder"
ITEM_KNN = "item-kNN"
PER_SHELF = "static per shelf"
RULES = (POPULAR, REORDER, ITEM_KNN, PER_SHELF)


def similarity_alone(release: str) -> str:
    """The name under which a release is scored without popularity, distance and repeat terms."""
    return f"{release}, similarity alone"


class Interval(BaseModel, frozen=True):
    """A mean over sessions, with a confidence interval from resampling users."""

    mean: float
    low: float
    high: float


class Slice(BaseModel, frozen=True):
    """Figures on some of the held-out choices."""

    sessions: int
    users: int
    metrics: dict[str, dict[str, Interval]]  # By method, then by a name in `METRICS`.


class Business(BaseModel, frozen=True):
    value_captured: float | None  # The share of order value; None if events have no values.
    coverage: float  # The share of the catalogue that anybody was shown.
    mean_km: float | None  # None without places.


class Evaluation(BaseModel, frozen=True):
    since: datetime  # The start of the held-out window.
    confidence: float
    overall: Slice
    slices: dict[str, Slice]  # "repeat", "new", "cold user" and "cold item", where they occur.
    areas: dict[str, Slice]  # The largest, in order; empty where there is only one.
    business: dict[str, Business]  # By method.
    curves: dict[str, dict[int, float]]  # By method: recall at each k of `CURVE`.

    @property
    def methods(self) -> list[str]:
        return list(self.overall.metrics)

    def mean(self, method: str, metric: str) -> float:
        return self.overall.metrics[method][metric].mean


class Cost(BaseModel, frozen=True):
    models: int
    parameters: int
    cpu_seconds: float


class CurrentFeed(BaseModel, frozen=True):
    """A user's own recommendations beside ours, on the held-out sessions that they cover."""

    sessions: int
    median_length: float  # Of their feeds; recall at a longer cut says little about them.
    rows_set_aside: int  # With no user or time, or an item that is not in the catalogue.
    ours: dict[str, Interval]  # All three by metric.
    theirs: dict[str, Interval]
    lead: dict[str, Interval]  # Ours minus theirs, session by session.


class Comparison(BaseModel, frozen=True):
    evaluation: Evaluation  # The model under test is `OURS`.
    leads: dict[str, dict[str, Interval]]  # Ours minus each other method, by metric.
    costs: dict[str, Cost]  # Of the methods that were trained for this comparison.
    current_feed: CurrentFeed | None
