"""The gate's comparisons: is the challenger worse than what it would replace?"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import polars as pl

from twotower.pipeline.gate.verdict import GateCheck
from twotower_core.spec.operations import Gate
from twotower_training.evaluation.bootstrap import paired_interval
from twotower_training.evaluation.results import ITEM_KNN, POPULAR, REORDER

METRICS = ("recall@10", "recall@100")
FLOORS = (REORDER, ITEM_KNN, POPULAR)  # Where people seldom repeat, the first is no floor.

# Another seed moves recall by about these shares of itself, which a large window finds significant.
TOLERANCE, AREA_TOLERANCE = 0.015, 0.05


@dataclass(frozen=True)
class _Scope:
    """Some of the sessions, and how strictly they are judged."""

    name: str
    rows: pl.Expr
    risk: float  # Their share of the gate's risk of a false refusal.
    tolerance: float


_OVERALL = _Scope("overall", pl.lit(True), 1, TOLERANCE)


@dataclass(frozen=True)
class GateComparison:
    """Judges a challenger's outcomes. Every frame has one row a session, in the same order."""

    settings: Gate
    challenger: pl.DataFrame
    rules: Mapping[str, pl.DataFrame]

    def against_champion(self, champion: pl.DataFrame) -> list[GateCheck]:
        """Judge on sessions that neither model has learned from, overall and area by area."""
        scopes = self._scopes()
        to_champion = [
            _loss(self.challenger, champion, metric, scope)
            for scope in scopes
            for metric in self._worse(self.challenger, champion, scope)
        ]
        to_rules = [
            f"{name}: {_loss(self.challenger, rule, metric, scope)}"
            for name, rule in self.rules.items()
            for scope in scopes
            for metric in self._worse(self.challenger, rule, scope)
            if _mean(champion, metric, scope) > _mean(rule, metric, scope)
        ]
        where = f"overall or in {len(scopes) - 1} areas" if len(scopes) > 1 else "overall"
        return [
            _check(
                "champion",
                to_champion,
                f"Not significantly worse {where}, on {champion.height:,} held-out sessions.",
            ),
            _check("rules", to_rules, "No loss to a rule where the champion wins."),
        ]

    def against_rules(self) -> GateCheck:
        """Say which rules beat a model that has no champion to be judged against."""
        losses = [
            f"{name}: {_loss(self.challenger, rule, metric, _OVERALL)}"
            for name, rule in self.rules.items()
            for metric in METRICS
            if _mean(self.challenger, metric, _OVERALL) < _mean(rule, metric, _OVERALL)
        ]
        if losses:
            return GateCheck(
                name="rules", passed=None, detail=" ".join(["A rule beat this model.", *losses])
            )
        return _check("rules", [], "The model is at least as good as every rule.")

    def after_fine_tuning(self, final: pl.DataFrame) -> GateCheck:
        """Check that a model which has learned from these very sessions does no worse on them."""
        worse = self._worse(final, self.challenger, _OVERALL)
        return _check(
            "fine-tuning",
            [_loss(final, self.challenger, metric, _OVERALL) for metric in worse],
            "Learning from the held-out window did the released model no harm.",
        )

    def _scopes(self) -> list[_Scope]:
        """All sessions, and each sizeable area.

        The areas share half of the risk. So one of many does not look worse by chance every week,
        and their number does not blunt the overall test.
        """
        sizes = self.challenger["area"].value_counts().sort("area")
        areas = sizes.filter(
            pl.col("count") >= self.settings.min_sessions, pl.col("count") < self.challenger.height
        )["area"]
        return [
            replace(_OVERALL, risk=0.5 if len(areas) else 1),
            *(
                _Scope(
                    f"in {area}", pl.col("area").eq_missing(area), 0.5 / len(areas), AREA_TOLERANCE
                )
                for area in areas
            ),
        ]

    def _worse(self, ours: pl.DataFrame, theirs: pl.DataFrame, scope: _Scope) -> Iterator[str]:
        """Each metric on which ours is worse by more than the tolerance, and significantly so."""
        confidence = 1 - (1 - self.settings.confidence) * scope.risk / len(METRICS)
        for metric in METRICS:
            if _mean(ours, metric, scope) < _mean(theirs, metric, scope) * (1 - scope.tolerance):
                user, a = ours.filter(scope.rows).select("user", metric)
                if paired_interval(user, a, theirs.filter(scope.rows)[metric], confidence).high < 0:
                    yield metric


def _mean(outcomes: pl.DataFrame, metric: str, scope: _Scope) -> float:
    return float(outcomes.filter(scope.rows)[metric].to_numpy().mean())


def _loss(ours: pl.DataFrame, theirs: pl.DataFrame, metric: str, scope: _Scope) -> str:
    figures = f"{_mean(ours, metric, scope):.3f} against {_mean(theirs, metric, scope):.3f}"
    return f"{metric} {scope.name} is {figures}."


def _check(name: str, losses: list[str], otherwise: str) -> GateCheck:
    return GateCheck(name=name, passed=not losses, detail=" ".join(losses) or otherwise)
