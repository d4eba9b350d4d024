"""How results look. Results go to standard output and progress to standard error."""

import shlex
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

from rich import progress as bars
from rich.console import Console
from rich.table import Table

from twotower_core.runtime.progress import Progress

# Ids, labels and paths are users' text, so nothing printed is read as markup.
out = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
err = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)

_NAME_WIDTH = 12


def watch(name: str, step: Callable[[Progress], str]) -> None:
    """Do a step under a progress bar, and leave one line with its time and its summary."""
    started = time.perf_counter()
    with progress_bar() as bar:
        summary = step(track(bar, name))
    first, *more = summary.splitlines()
    err.print(f"{name:<{_NAME_WIDTH}}", style="bold green", end="")
    err.print(f"{time.perf_counter() - started:6.1f} s  {first}")
    for line in more:
        err.print(" " * (_NAME_WIDTH + 10) + line, style="yellow")


def progress_bar() -> bars.Progress:
    return bars.Progress(
        bars.TextColumn(f"{{task.description:<{_NAME_WIDTH - 1}}}", style="bold"),
        bars.TimeElapsedColumn(),
        bars.BarColumn(),
        bars.TimeRemainingColumn(compact=True),
        bars.TextColumn("{task.fields[note]}", style="dim", markup=False),
        console=err,
        transient=True,
        refresh_per_second=4,
        disable=not err.is_terminal,
    )


def track(bar: bars.Progress, name: str) -> Progress:
    task = bar.add_task(name, total=None, note="")
    return lambda done, total, note: bar.update(task, completed=done, total=total, note=note)


def table(header: Sequence[str], rows: Iterable[Sequence[str]], right: Sequence[int] = ()) -> None:
    grid = Table(box=None, pad_edge=False, show_header=any(header))
    for position, title in enumerate(header):
        grid.add_column(title, justify="right" if position in right else "left", overflow="fold")
    for row in rows:
        grid.add_row(*row)
    out.print(grid)


def command(name: str, spec: Path, *arguments: str) -> str:
    return shlex.join(["twotower", name, str(spec), *arguments])


def moment(time: datetime) -> str:
    return f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC"


def age(time: datetime | None) -> str:
    if time is None:
        return "never"
    minutes = max(0, (datetime.now(UTC) - time).total_seconds() / 60)
    for unit, size in (("days", 1440), ("hours", 60)):
        if minutes >= 2 * size:
            return f"{moment(time)} ({minutes / size:.0f} {unit} ago)"
    return f"{moment(time)} ({minutes:.0f} min ago)"
