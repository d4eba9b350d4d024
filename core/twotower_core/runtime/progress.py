"""How long work tells its caller how far it has got."""

from collections.abc import Callable

# Called with the work done, the work expected in all, and a few words on the current state.
Progress = Callable[[float, float, str], None]


def unwatched(done: float, total: float, note: str) -> None:
    """The `Progress` of work that nobody is watching."""


# Given a step's name and a function that does it, calls that function with a `Progress`.
Watcher = Callable[[str, Callable[[Progress], str]], object]


def silently(name: str, step: Callable[[Progress], str]) -> str:
    """The `Watcher` that shows nothing."""
    return step(unwatched)
