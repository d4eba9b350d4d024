"""Holds Ray's first worker between two checkpoints, so that a test can do something to it."""

import os
import time
from pathlib import Path

from ray.train.v2._internal.execution.callback import WorkerCallback

from tests.services import ROOT, eventually


class Trap:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(exist_ok=True)
        self.environment = {
            "RAY_TRAIN_CALLBACKS": f"{__name__}.Spring",
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
            "TRAP": str(folder),
        }

    def caught(self):
        """Wait for a worker, and return its process id."""
        eventually((self.folder / "caught").exists, 240)
        pid = int((self.folder / "caught").read_text())
        (self.folder / "caught").unlink()
        return pid

    def open(self):
        (self.folder / "open").touch()

    def starts(self):
        """How each worker so far began, in order: `0/2 fresh` is the first of two."""
        return (self.folder / "starts").read_text().splitlines()


class Spring(WorkerCallback):
    def after_init_train_context(self):
        from twotower_core.runtime.files import write_text
        from twotower_training import distributed, loop

        train, folder = loop.train, Path(os.environ["TRAP"])

        def trapped(*paths, progress, resume_from, on_checkpoint, **options):
            saved = [resume_from] if resume_from else []
            with (folder / "starts").open("a") as starts:
                how = "resumed" if resume_from else "fresh"
                starts.write(f"{distributed.rank()}/{distributed.count()} {how}\n")

            def checkpoint(path):
                on_checkpoint(path)
                saved.append(path)

            def hold(*state):
                progress(*state)
                if saved and distributed.rank() == 0 and not (folder / "open").exists():
                    time.sleep(1)  # For Ray's controller to take note of the checkpoint.
                    write_text(folder / "caught", str(os.getpid()))
                    eventually((folder / "open").exists)

            train(
                *paths, progress=hold, resume_from=resume_from, on_checkpoint=checkpoint, **options
            )

        loop.train = trapped
