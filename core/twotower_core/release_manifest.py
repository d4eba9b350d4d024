"""`release.json`: what a release is and needs. Reading it takes no PyTorch."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from twotower_core.data.trained_inputs import TrainedInputs
from twotower_core.errors import TwotowerError
from twotower_core.spec.signature import Signature

# Raise it with any change to what a release stores, a new key in the signature included, and have
# `format_for` give it for each release that the change touches.
FORMAT = 3
_FORMAT_WITHOUT_FEAST = 2  # Format 3 adds only that key, so other releases stay readable as 2.

MANIFEST = "release.json"


@dataclass(frozen=True)
class Ablation:
    """Parts of the method that can be switched off, to measure what each is worth."""

    logq: bool = True
    shared_table: bool = True
    spatial_batches: bool = True
    history: bool = True  # Without it, the user is a row in a table of user ids.


class Manifest(BaseModel, frozen=True):
    format: int  # The one that the release was written in.
    signature: Signature
    inputs: TrainedInputs | None = None  # Format 1 did not record them.
    ablation: Ablation
    trained_through: datetime
    sha256: dict[str, str]  # Of each other file.

    @classmethod
    def read(cls, folder: Path) -> Self:
        """The manifest of a release in any format up to this one."""
        with reading_release(folder):
            content = json.loads((folder / MANIFEST).read_bytes())
            if content["format"] > FORMAT:
                raise TwotowerError(
                    f"The release in {folder} has format {content['format']}, and this twotower "
                    f"reads up to {FORMAT}. Upgrade twotower."
                )
            if content["format"] == 1:  # It held the whole spec.
                content["signature"] = Signature.of(content.pop("spec"))
            return cls.model_validate(content)

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(self.model_dump_json(indent=2), encoding="utf-8")

    def verify(self, folder: Path) -> None:
        """Raise `ValueError` unless the files are as they were written."""
        for name, digest in self.sha256.items():
            if sha256_of(folder / name) != digest:
                raise ValueError(f"{name} has changed since it was written")


def format_for(signature: Signature) -> int:
    """The format in which a release with this signature is written."""
    return FORMAT if signature.feast_columns else _FORMAT_WITHOUT_FEAST


@contextmanager
def reading_release(folder: Path) -> Iterator[None]:
    """Report whatever goes wrong in the block as a corrupt release."""
    try:
        yield
    except (OSError, ValueError, KeyError, TypeError, RuntimeError) as error:
        raise TwotowerError(
            f"The release in {folder} is corrupt: {error}. Roll back, or train again."
        ) from error


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
