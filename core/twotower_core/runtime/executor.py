"""Where a function of each shard runs: in this process, or on a cluster."""

from collections.abc import Callable, Iterable, Iterator
from typing import Protocol


class Executor(Protocol):
    """Gives `function(*call)` for each call, in order.

    What all calls share belongs in the function, as in a `partial`. The function, the calls and the
    results can be pickled, and a call that is repeated does no harm.
    """

    def __call__[Result](
        self, function: Callable[..., Result], calls: Iterable[tuple[object, ...]]
    ) -> Iterator[Result]: ...


def in_process[Result](
    function: Callable[..., Result], calls: Iterable[tuple[object, ...]]
) -> Iterator[Result]:
    """The executor that makes each call here, when its result is asked for."""
    return (function(*call) for call in calls)
