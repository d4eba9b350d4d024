"""Writes that a crash or a full disk cannot leave half done."""

import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

DRAFT_PREFIX = ".draft-"


@contextmanager
def atomic(target: Path) -> Iterator[Path]:
    """Yield a path to make a file or a folder at; it becomes `target` if the block succeeds.

    A file replaces an older one. A folder is immutable, so the first one to be finished stays.
    The draft is hidden and has no suffix, so that no reader's glob meets half a file.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f"{DRAFT_PREFIX}{uuid.uuid4().hex}")
    try:
        yield draft
        try:
            draft.replace(target)
        except OSError:
            if not (draft.is_dir() and target.is_dir()):
                raise
    finally:
        remove(draft)


def write_text(target: Path, text: str) -> None:
    with atomic(target) as draft:
        draft.write_text(text, encoding="utf-8")


def remove_drafts(folder: Path) -> None:
    """Delete what killed writers left in a folder. No one may be writing there."""
    for draft in folder.glob(f"{DRAFT_PREFIX}*"):
        remove(draft)


def remove(path: Path) -> None:
    """Delete a file or a folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
