"""A figure of an export with the limit that it must keep to, and how limits age."""

from dataclasses import dataclass

_HALF_LIFE_DAYS = 30


@dataclass(frozen=True)
class Measure:
    table: str
    name: str  # What holds if the value is within its limit.
    value: float
    detail: str
    least: float | None = None
    most: float | None = None


def faded(now: float, loss: float, days: int) -> float:
    """The figure that the next export is held to: today's, plus what remains of a tolerated loss.

    Losses therefore add up from run to run, while slow attrition is forgiven as `days` of new
    events go by.
    """
    return round(now + max(loss, 0) * float(0.5 ** (days / _HALF_LIFE_DAYS)), 4)
