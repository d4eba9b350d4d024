"""Failures of the company's Feast stores that may pass, unlike a fault in the spec."""

from collections.abc import Iterator
from contextlib import contextmanager

from twotower_core.errors import TwotowerError


class FeastDownError(TwotowerError):
    """The company's Feast registry or stores cannot be read just now."""


@contextmanager
def reaching(part: str, where: str) -> Iterator[None]:
    """Report as an outage whatever a store's driver raises in the block."""
    try:
        yield
    except TwotowerError:
        raise
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise FeastDownError(f"Cannot read the {part} of `{where}`. {reason}") from None
