"""The `twotower` command. Commands import what they need when they run, so `--help` is instant."""

import signal
import sys
from collections.abc import Callable

import typer

from twotower.cli import operating, running, serving
from twotower_core.errors import TwotowerError, redacted_exceptions
from twotower_core.redaction import redact_logs
from twotower_core.runtime.garbage import collect_rarely

app = typer.Typer(
    help="Turn an order log and a catalogue into a live, location-aware recommendation service.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)

_PANELS: dict[str, tuple[Callable[..., None], ...]] = {
    "Start": (running.demo, running.init, running.check, running.run),
    "Recommend": (serving.recommend, serving.embed, serving.serve, serving.up),
    "Judge": (running.evaluate, running.try_, operating.report),
    "Operate": (
        operating.status,
        running.materialize,
        running.refresh,
        operating.promote,
        operating.rollback,
        operating.erase,
        operating.feast_repo,
    ),
}
for panel, commands in _PANELS.items():
    for command in commands:
        name = command.__name__.rstrip("_").replace("_", "-")
        app.command(name, rich_help_panel=panel)(command)


@app.callback()
def _before_any_command(context: typer.Context) -> None:
    if context.invoked_subcommand != "serve":  # Rarer collections are longer, and requests wait.
        collect_rarely()


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So clean-up runs.
    redact_logs()
    try:
        with redacted_exceptions():
            app(prog_name="twotower")
    except (TwotowerError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_status if isinstance(error, TwotowerError) else 1)
