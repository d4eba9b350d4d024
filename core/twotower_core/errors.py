"""Failures that a person can act on. The CLI prints them without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

from twotower_core.redaction import redact, traceback_of


class TwotowerError(Exception):
    """Something went wrong, and the message says what to do about it, with no credentials."""

    exit_status = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(redact(str(message)))


class InputError(TwotowerError):
    """The spec, a table or a request is at fault."""

    exit_status = 2


class RefusedError(TwotowerError):
    """A model was trained, and the gate kept it from going live."""

    exit_status = 3


@contextmanager
def redacted_exceptions() -> Iterator[None]:
    """A block whose exceptions are safe to print with their causes.

    One of ours loses the causes that hold a credential. Any other that holds one becomes a
    `TwotowerError` with the redacted traceback as its message.
    """
    try:
        yield
    except Exception as error:
        text = traceback_of(error)
        if redact(text) == text:
            raise
        raise (error if isinstance(error, TwotowerError) else TwotowerError(text)) from None


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence naming the nearest known name, with a leading space; empty if none is near."""
    nearest = get_close_matches(name, list(known), n=1)
    return f" Did you mean `{nearest[0]}`?" if nearest else ""
