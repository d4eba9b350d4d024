"""Evaluations, comparisons and trials as tables for the terminal."""

from collections.abc import Iterable, Mapping

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from twotower.trials.results import Trials
from twotower_training.evaluation.results import (
    CONFIDENCE,
    CUTS,
    METRICS,
    OURS,
    REORDER,
    RETRAINED,
    SHOWN,
    Comparison,
    Cost,
    CurrentFeed,
    Evaluation,
    Interval,
    Slice,
)

_FEW_USERS = 10  # Resampling fewer says nothing, so no interval is shown.
_RECALLS = [f"recall@{k}" for k in CUTS]
_NDCGS = [f"ndcg@{k}" for k in CUTS]


def evaluation_tables(evaluation: Evaluation, *, brief: bool = False) -> Group:
    """An evaluation's tables; with `brief`, only each method's recall."""
    overall = evaluation.overall
    heading = Text(
        f"{overall.sessions:,} held-out sessions of {overall.users:,} users, from "
        f"{evaluation.since:%Y-%m-%d %H:%M} UTC on, with {evaluation.confidence:.0%} intervals"
    )
    tables = [_by_method("Recall", overall.metrics, _RECALLS)]
    if not brief:
        ours = evaluation.methods[0]
        tables.append(_by_method("NDCG", overall.metrics, _NDCGS))
        tables.append(_by_slice("Slice", evaluation.slices, ours))
        if evaluation.areas:
            tables.append(_by_slice("Area", evaluation.areas, ours))
        tables.append(_business(evaluation))
    return Group(heading, *tables)


def comparison_tables(comparison: Comparison) -> Group:
    title = f"Lead of {OURS}, session by session (* the interval excludes 0)"
    tables = [_by_method(title, comparison.leads, _RECALLS, signed=True)]
    if comparison.costs:
        tables.append(_costs(comparison.costs, comparison.evaluation))
    if comparison.current_feed:
        tables.append(_current_feed(comparison.current_feed, comparison.evaluation.overall))
    return Group(evaluation_tables(comparison.evaluation), *tables)


def trial_tables(found: Trials) -> Group:
    trained = [each for each in found.trials if not each.error]
    heading = Text(
        f"{found.sessions:,} held-out sessions from {found.since:%Y-%m-%d %H:%M} UTC on, "
        f"with {CONFIDENCE:.0%} intervals"
    )
    rows = (
        [
            each.name,
            *(_interval(each.metrics[name]) for name in _RECALLS),
            f"{each.cpu_seconds:,.0f}",
        ]
        for each in trained
    )
    tables = [_table("Recall", ["", *_RECALLS, "CPU s"], rows)]
    if leads := {each.name: each.lead for each in trained[1:]}:
        title = f"Lead over {trained[0].name}, session by session (* the interval excludes 0)"
        tables.append(_by_method(title, leads, _RECALLS, signed=True))
    failures = [Text(f"\n{each.name}: {each.error}", "red") for each in found.trials if each.error]
    where = Text(f"\nThe runs are in MLflow's experiment `{found.experiment}`.")
    return Group(heading, *tables, *failures, where)


def _by_method(
    title: str,
    figures: Mapping[str, Mapping[str, Interval]],
    metrics: list[str],
    *,
    signed: bool = False,
) -> Group:
    show = _lead if signed else _interval
    rows = ([name, *(show(each[metric]) for metric in metrics)] for name, each in figures.items())
    return _table(title, ["", *metrics], rows)


def _by_slice(kind: str, slices: Mapping[str, Slice], ours: str) -> Group:
    def cell(part: Slice, metric: str) -> str:
        figure, rule = part.metrics[ours][metric], part.metrics[REORDER][metric]
        shown = _interval(figure) if part.users >= _FEW_USERS else f"{figure.mean:.3f}{'':7}"
        return f"{shown} ({rule.mean:.3f})"

    metrics = _RECALLS[:2]
    rows = (
        [name, f"{part.sessions:,}", *(cell(part, metric) for metric in metrics)]
        for name, part in slices.items()
    )
    title = f"By {kind.lower()}: {ours}, with the {REORDER} rule in brackets"
    return _table(title, [kind, "sessions", *metrics], rows)


def _business(evaluation: Evaluation) -> Group:
    rows = (
        [
            name,
            "-" if each.value_captured is None else f"{each.value_captured:.1%}",
            f"{each.coverage:.1%}",
            "-" if each.mean_km is None else f"{each.mean_km:.2f}",
        ]
        for name, each in evaluation.business.items()
    )
    columns = ["", "value captured", "catalogue shown", "mean km"]
    return _table(f"The first {SHOWN} items of each feed", columns, rows)


def _costs(costs: Mapping[str, Cost], evaluation: Evaluation) -> Group:
    rows = (
        [
            name,
            f"{evaluation.mean(name, 'recall@10'):.3f}",
            f"{cost.models:,}",
            f"{cost.parameters:,}",
            f"{cost.parameters / costs[RETRAINED].parameters:.2f}x",
            f"{cost.cpu_seconds:,.1f}",
        ]
        for name, cost in costs.items()
    )
    columns = ["", "recall@10", "models", "parameters", "size", "CPU s"]
    return _table("Trained for this comparison", columns, rows)


def _current_feed(feed: CurrentFeed, overall: Slice) -> Group:
    title = (
        f"Your current feed, on the {feed.sessions:,} of {overall.sessions:,} sessions that it "
        f"covers. Its median length is {feed.median_length:g}, so longer cuts favour {OURS}."
    )
    if feed.rows_set_aside:
        title += f" {feed.rows_set_aside:,} rows had no user, no time or an unknown item."
    rows = (
        [name, _interval(feed.ours[name]), _interval(feed.theirs[name]), _lead(feed.lead[name])]
        for name in METRICS
    )
    return _table(title, ["", OURS, "current feed", "lead"], rows)


def _table(title: str, columns: list[str], rows: Iterable[list[str]]) -> Group:
    table = Table(columns[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in columns[1:]:
        table.add_column(column, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(Text, row))
    return Group(Text(f"\n{title}", style="bold"), table)


def _interval(figure: Interval) -> str:
    return f"{figure.mean:.3f} ±{(figure.high - figure.low) / 2:.3f}"


def _lead(figure: Interval) -> str:
    sure = "*" if figure.low > 0 or figure.high < 0 else " "
    return f"{figure.mean:+.3f} ±{(figure.high - figure.low) / 2:.3f}{sure}"
