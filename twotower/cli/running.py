"""Commands that read the tables: from a first spec to a trained and judged model."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import twotower
from twotower.cli import terminal
from twotower.cli.options import VERSION_HELP, AcceptChanges, Json, Local, SpecPath
from twotower.cli.serving import show_feed
from twotower.cli.terminal import err, out
from twotower_core.errors import InputError

if TYPE_CHECKING:
    from twotower.pipeline.runs import Run


def demo(
    name: Annotated[Literal["eats", "grocery"], typer.Argument(help="Which data.")] = "eats",
    folder: Annotated[Path, typer.Option(help="Where to put it.")] = Path("twotower-demo"),
    local: Local = False,
) -> None:
    """Run everything on a simulated delivery market, or on real grocery baskets."""
    from twotower.demo import CREDITS, sample_request, write_demo

    err.print(CREDITS[name])
    spec = write_demo(name, folder / name)
    project = twotower.Project(spec)
    done = project.run(local=local, watcher=terminal.watch)
    request = sample_request(project.spec, done.market.sample.dataset)
    out.print(f"\nThe feed of user {request['user_id']} at {request['time']}", style="bold")
    with project.open(search="memory") as live:
        show_feed(live.recommend(twotower.RecommendRequest(**request, k=10, explain=True)))
    _show_run(spec, done)


def init(
    events: Annotated[str, typer.Argument(help="The order log: a file, a folder or a URL.")],
    items: Annotated[str | None, typer.Argument(help="The catalogue.")] = None,
    spec: Annotated[Path, typer.Option("--out", help="The spec to write.")] = Path("spec.yaml"),
    sql: Annotated[str | None, typer.Option(help="The log's query, in a database.")] = None,
    items_sql: Annotated[str | None, typer.Option(help="The catalogue's query.")] = None,
) -> None:
    """Draft a commented spec from your files or your database."""
    from twotower_core.runtime.files import write_text
    from twotower_features.drafting.draft import draft_spec

    if spec.exists():
        raise InputError(f"{spec} already exists. Name another file with --out.")
    draft = draft_spec(events, items, spec.absolute().parent, sql=sql, items_sql=items_sql)
    write_text(spec, draft)
    print(draft)
    err.print(f"Wrote {spec}. Read it, then run: {terminal.command('run', spec)}")


def check(spec: SpecPath, json: Json = False) -> None:
    """Read and validate the tables."""
    from twotower_features.export import set_aside_file

    project = twotower.Project(spec)
    data = project.check()
    if json:
        print(data.model_dump_json())
    else:
        out.print(data.describe(set_aside_file(project.spec, project.settings)))
        out.print("The tables are valid.", style="bold green")


def run(
    spec: SpecPath, local: Local = False, accept_changes: AcceptChanges = False, json: Json = False
) -> None:
    """Validate, materialize, train, evaluate, register, index and, if the gate agrees, promote."""
    project = twotower.Project(spec)
    done = project.run(local=local, accept_changes=accept_changes, watcher=terminal.watch)
    if json:
        print(done.record.model_dump_json())
    else:
        _show_run(spec, done)


def materialize(
    spec: SpecPath, local: Local = False, accept_changes: AcceptChanges = False, json: Json = False
) -> None:
    """Validate the tables and bring the features up to date, as the hourly DAG does."""
    project = twotower.Project(spec)
    done = project.materialize(local=local, accept_changes=accept_changes, watcher=terminal.watch)
    if json:
        print(done.record.model_dump_json())


def refresh(
    spec: SpecPath, local: Local = False, accept_changes: AcceptChanges = False, json: Json = False
) -> None:
    """Bring the features and the live index up to date, without training."""
    done = twotower.Project(spec).refresh(
        local=local, accept_changes=accept_changes, watcher=terminal.watch
    )
    if json:
        print(done.record.model_dump_json())


def evaluate(
    spec: SpecPath,
    version: Annotated[str, typer.Option(help=VERSION_HELP)] = "champion",
    baselines: Annotated[bool, typer.Option("--baselines", help="Add a DeepMF per area.")] = False,
    ablate: Annotated[bool, typer.Option("--ablate", help="Retrain without each part.")] = False,
    recommendations: Annotated[
        Path | None, typer.Option(help="Your current feed, to score on the same sessions.")
    ] = None,
    json: Json = False,
) -> None:
    """Score a release on sessions that it has not learned from."""
    from twotower.cli.scoreboard import comparison_tables

    project = twotower.Project(spec)
    with terminal.progress_bar() as bar:
        comparison = project.evaluate(
            version,
            baselines=baselines,
            ablate=ablate,
            recommendations=recommendations,
            progress=terminal.track(bar, "evaluate"),
        )
    if json:
        print(comparison.model_dump_json())
    else:
        out.print(comparison_tables(comparison))


def try_(
    spec: SpecPath,
    options: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=A,B", help="Values to try. Repeat it for other keys."),
    ] = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Train and score settings on one split, beside the champion's. Nothing live changes."""
    from twotower.cli.scoreboard import trial_tables
    from twotower.trials.settings import parse_grid

    project, grid = twotower.Project(spec), parse_grid(options or [])
    with terminal.progress_bar() as bar:
        trials = project.try_settings(grid, local=local, progress=terminal.track(bar, "try"))
    if json:
        print(trials.model_dump_json())
    else:
        out.print(trial_tables(trials))


def _show_run(spec: Path, done: Run) -> None:
    from twotower.cli.scoreboard import evaluation_tables

    record = done.record
    assert record.evaluation and record.verdict
    out.print()
    out.print(evaluation_tables(record.evaluation, brief=True))
    out.print(f"\nDone in {sum(record.seconds.values()):.0f} s. {record.verdict.headline}")
    out.print(f"Report: {os.path.relpath(done.report)}\n\nNext:")
    for name, purpose in (("serve", "the API and the explorer"), ("up", "the same, on a schedule")):
        out.print(f"  {terminal.command(name, spec)}  # {purpose}")
