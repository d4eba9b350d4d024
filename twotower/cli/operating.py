"""Commands that look at, or change, what is live."""

import shutil
from pathlib import Path
from typing import Annotated

import typer

import twotower
from twotower.cli import terminal
from twotower.cli.options import VERSION_HELP, Json, SpecPath
from twotower.cli.terminal import out

_MOVERS = {
    "gate": "promoted by the gate",
    "promote": "promoted by hand",
    "rollback": "rolled back to",
    "mlflow": "moved in MLflow",
}
_PROMOTIONS_SHOWN = 10


def status(spec: SpecPath, json: Json = False) -> None:
    """Show what is live, how fresh the features are, and the history of promotions."""
    found = twotower.Project(spec).status()
    if json:
        print(found.model_dump_json())
        return
    rows = [
        (
            alias,
            f"version {each.version}, trained through {terminal.moment(each.trained_through)}, "
            f"gate: {each.gate or 'not run'}",
        )
        for alias, each in sorted(found.aliases.items(), reverse=True)
    ] or [("champion", "none yet")]
    if found.held:
        rows.append(("promotion", "held by a rollback, until `twotower promote`"))
    rows += [
        ("features", terminal.age(found.features_as_of)),
        ("catalogue", terminal.age(found.catalogue_as_of)),
        ("Feast repo", str(found.feast_repo)),
    ]
    out.print(found.name, style="bold")
    for label, value in rows:
        out.print(f"{label:<12}{value}")
    if found.promotions:
        out.print()
        moves = reversed(found.promotions[-_PROMOTIONS_SHOWN:])
        terminal.table(
            ("when", "champion", "how"),
            ((terminal.moment(move.time), move.version, _MOVERS[move.by]) for move in moves),
        )


def promote(
    spec: SpecPath, version: Annotated[str, typer.Argument(help=VERSION_HELP)] = "challenger"
) -> None:
    """Make a version the champion, whatever the gate said."""
    out.print(f"Version {twotower.Project(spec).promote(version)} is the champion.")


def rollback(spec: SpecPath) -> None:
    """Go back to the previous champion, and hold automatic promotion."""
    out.print(f"Version {twotower.Project(spec).rollback()} is the champion again.")
    out.print("No model will go live by itself until you next promote one.")


def report(
    spec: SpecPath,
    version: Annotated[str, typer.Option(help=VERSION_HELP)] = "challenger",
    copy: Annotated[Path | None, typer.Option("--out", help="Where to save a copy.")] = None,
) -> None:
    """Print the path of a run's HTML report; by default, the newest run's."""
    found = twotower.Project(spec).report(version)
    print(shutil.copy(found, copy) if copy else found)


def feast_repo(spec: SpecPath) -> None:
    """Write the Feast repository in this home, and print its path."""
    print(twotower.Project(spec).feast_repo())


def erase(spec: SpecPath, user: Annotated[str, typer.Option(help="The user's id.")]) -> None:
    """Delete what is stored of a user, and ignore their rows in the tables from now on."""
    twotower.Project(spec).erase(user)
    out.print(f"User {user} is erased.")
