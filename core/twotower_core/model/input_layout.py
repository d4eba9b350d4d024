"""Names for the columns of a model input."""

from collections.abc import Iterator


class InputLayout:
    """The columns of one input array, in the order that the weights expect."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, name: str) -> int:
        return self._names.index(name)

    def span(self, first: str, last: str) -> slice:
        """The columns from one name to another, both included."""
        return slice(self[first], self[last] + 1)
