"""Training once for all the tests that would train on the same examples.

The loop is deterministic, as tests/training/test_loop.py shows, so a copy is the same model.
"""

import shutil
from contextlib import contextmanager
from unittest import mock

from twotower_core.runtime.files import atomic
from twotower_core.runtime.locks import lock


@contextmanager
def trainings_kept_in(folder):
    """Within the block, `loop.train` keeps its results in a folder that processes may share."""
    from twotower_training import loop
    from twotower_training.ray.launch import fingerprint

    def train_once(examples, out, *, progress, train=loop.train):
        kept = folder / fingerprint(examples, "")
        with lock(kept.with_suffix(".lock")):
            if not kept.exists():
                with atomic(kept) as draft:
                    train(examples, draft, progress=progress)
        shutil.copytree(kept, out)

    folder.mkdir(exist_ok=True)
    with mock.patch.object(loop, "train", train_once):
        yield
