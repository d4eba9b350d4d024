"""Arguments that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

SpecPath = Annotated[Path, typer.Argument(metavar="SPEC", help="The spec file.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")]
Local = Annotated[bool, typer.Option("--local", help="Work in this process, without Ray.")]
AcceptChanges = Annotated[
    bool,
    typer.Option("--accept-changes", help="Accept an export that is much smaller than the last."),
]
VERSION_HELP = "A version's number, or an alias."
