"""How long work tells its caller how far it has got."""

from collections.abc import Callable

# Called with the work done, the work expected in all, and a few words on the current state.
Progress = Callable[[float, float, str], None]


def unwatched(done: float, total: float, note: str) -> None:
    """The `Progress` of work that nobody is watching."""
