"""Starting a private Ray on this machine, for one training job."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from twotower_core.errors import TwotowerError
from twotower_core.privacy import private_ray
from twotower_core.runtime.child_process import child_process
from twotower_core.runtime.files import remove
from twotower_training.ray.job import DRIVER, TUNING, TrainingJob


@contextmanager
def embedded_ray(job: TrainingJob, log: Path) -> Iterator[Callable[[], bool]]:
    """Start a Ray for this job alone. Yields a short wait that says whether the job is over."""
    remove(log)
    # Ray's sockets live in the scratch folder, and their paths have to be short.
    with TemporaryDirectory(prefix="twotower-", dir="/tmp") as scratch:
        environment = os.environ | TUNING | private_ray(Path(scratch)) | {"TMPDIR": scratch}
        command = [sys.executable, "-P", "-m", DRIVER, job.model_dump_json(), scratch]
        with child_process(command, environment, log) as driver:

            def finished() -> bool:
                with suppress(subprocess.TimeoutExpired):
                    if driver.wait(0.25):
                        raise TwotowerError(f"Training on Ray failed. Its log is {log}.")
                return driver.returncode is not None

            yield finished
