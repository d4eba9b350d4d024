"""A private Ray on this machine, for one job."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from twotower_core.errors import TwotowerError
from twotower_core.privacy import private_ray
from twotower_core.runtime.child_process import child_process
from twotower_core.runtime.files import remove
from twotower_training.ray.job import TUNING

# A Ray made for one job has no use for these, and each costs a process or its imports.
_LEAN = {
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


@contextmanager
def embedded_ray(module: Sequence[str], log: Path) -> Iterator[Callable[[], bool]]:
    """Run a job in a private process. Yields a short wait that says whether the job is over.

    The job is `python -m` with a module, its arguments and a scratch folder for `start_ray`.
    """
    remove(log)
    # Ray's sockets live in the scratch folder, and their paths have to be short.
    with TemporaryDirectory(prefix="twotower-", dir="/tmp") as scratch:
        environment = os.environ | TUNING | _LEAN | private_ray(Path(scratch)) | {"TMPDIR": scratch}
        command = [sys.executable, "-P", "-m", *module, scratch]
        with child_process(command, environment, log) as driver:

            def finished() -> bool:
                with suppress(subprocess.TimeoutExpired):
                    if driver.wait(0.25):
                        raise TwotowerError(f"Training on Ray failed. Its log is {log}.")
                return driver.returncode is not None

            yield finished


def start_ray(scratch: str, cpus: int) -> None:
    """Start the Ray of a job that `embedded_ray` runs."""
    import ray

    ray.init(
        address="local",
        num_cpus=cpus,
        object_store_memory=100 << 20,
        include_dashboard=False,
        _temp_dir=scratch,
    )
