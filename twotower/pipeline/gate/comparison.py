"""The gate's comparisons: is the challenger worse than what it would replace?"""

from collections.abc import Iterator
from dataclasses import dataclass

import polars as pl

from twotower.pipeline.gate.verdict import GateCheck
from twotower_core.spec.operations import Gate
from twotower_training.evaluation.bootstrap import paired_interval
from twotower_training.evaluation.results import Interval

METRICS = ("recall@10", "recall@100")


@dataclass(frozen=True)
class GateComparison:
    """Frames of outcomes have one row for each session, in the same order."""

    rules: Gate
    challenger: pl.DataFrame
    reorder: pl.DataFrame

    def against_champion(self, champion: pl.DataFrame) -> list[GateCheck]:
        """Judge on sessions that neither model has trained on, overall and area by area."""
        scopes = self._scopes()
        beaten_by_rule = [
            loss
            for name, rows in scopes.items()
            for metric, loss in self._losses(self.challenger, self.reorder, name, rows, len(scopes))
            if _mean(champion.filter(rows), metric) > _mean(self.reorder.filter(rows), metric)
        ]
        beaten_by_champion = [
            loss
            for name, rows in scopes.items()
            for _, loss in self._losses(self.challenger, champion, name, rows, len(scopes))
        ]
        where = f"overall or in {len(scopes) - 1} areas" if len(scopes) > 1 else "overall"
        return [
            _finding(
                "champion",
                beaten_by_champion,
                f"Not significantly worse {where}, on {champion.height:,} new sessions.",
            ),
            _finding(
                "reorder rule", beaten_by_rule, "No loss to the rule where the champion wins."
            ),
        ]

    def against_rule(self, champion_leads: dict[str, float] | None) -> GateCheck:
        """Judge against the reorder rule alone.

        `champion_leads` is what `leads` gave when the champion was judged. A challenger may trail
        the rule by as much as the champion did, and by any margin if there is no champion.
        """
        losses = []
        for metric in METRICS:
            gap = self._gap(self.challenger, self.reorder, metric, len(METRICS))
            if champion_leads is not None and gap.high < min(0, champion_leads.get(metric, 0)):
                losses.append(_loss(self.challenger, self.reorder, metric, "overall"))
        behind = [metric for metric, lead in self.leads().items() if lead < 0]
        if not losses and behind:
            figures = (_loss(self.challenger, self.reorder, each, "overall") for each in behind)
            detail = f"The reorder rule beat this model. {' '.join(figures)}"
            return GateCheck(name="reorder rule", passed=None, detail=detail)
        return _finding("reorder rule", losses, "The model is at least as good as the rule.")

    def after_fine_tuning(self, final: pl.DataFrame) -> GateCheck:
        """A model that has learned from these very sessions should not do worse on them."""
        losses = self._losses(final, self.challenger, "overall", pl.lit(True), 1)
        return _finding(
            "fine-tuning",
            [loss for _, loss in losses],
            "Learning from the held-out window did the released model no harm.",
        )

    def leads(self) -> dict[str, float]:
        return {each: _mean(self.challenger, each) - _mean(self.reorder, each) for each in METRICS}

    def _scopes(self) -> dict[str, pl.Expr]:
        sizes = self.challenger["area"].value_counts().sort("area")
        sizeable = sizes.filter(
            pl.col("count") >= self.rules.min_sessions, pl.col("count") < self.challenger.height
        )
        areas = {f"in {area}": pl.col("area").eq_missing(area) for area in sizeable["area"]}
        return {"overall": pl.lit(True), **areas}

    def _losses(
        self, ours: pl.DataFrame, theirs: pl.DataFrame, name: str, rows: pl.Expr, scopes: int
    ) -> Iterator[tuple[str, str]]:
        """Each metric on which ours is significantly worse, with a sentence that says so."""
        ours, theirs = ours.filter(rows), theirs.filter(rows)
        for metric in METRICS:
            if self._gap(ours, theirs, metric, scopes * len(METRICS)).high < 0:
                yield metric, _loss(ours, theirs, metric, name)

    def _gap(self, ours: pl.DataFrame, theirs: pl.DataFrame, metric: str, tests: int) -> Interval:
        # Bonferroni: with many areas, one of them would otherwise look worse by chance every week.
        confidence = 1 - (1 - self.rules.confidence) / tests
        users = ours["user"].to_numpy()
        return paired_interval(
            users, ours[metric].to_numpy(), theirs[metric].to_numpy(), confidence
        )


def _mean(outcomes: pl.DataFrame, metric: str) -> float:
    return float(outcomes[metric].to_numpy().mean())


def _loss(ours: pl.DataFrame, theirs: pl.DataFrame, metric: str, where: str) -> str:
    return f"{metric} {where} is {_mean(ours, metric):.3f} against {_mean(theirs, metric):.3f}."


def _finding(name: str, losses: list[str], otherwise: str) -> GateCheck:
    return GateCheck(name=name, passed=not losses, detail=" ".join(losses) or otherwise)
