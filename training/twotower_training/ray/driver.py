"""The Ray driver: `python -m twotower_training.ray.driver JOB [SCRATCH]`.

With a scratch folder it starts a Ray of its own there, and must be run by `embedded_ray`.
Without one it is the entry point of a job on an existing cluster.
"""

import importlib
import os
import sys
import threading

import ray

from twotower_training.ray.embedded import start_ray
from twotower_training.ray.job import TrainingJob


def _embedded(job: TrainingJob, scratch: str) -> None:
    # Importing torch and Ray Train takes about as long as Ray takes to start.
    importing = threading.Thread(target=importlib.import_module, args=["ray.train.torch"])
    importing.start()
    start_ray(scratch, job.workers + 1)  # It is also how many processes Ray starts at once.
    importing.join()
    from twotower_training.ray.torch_trainer import fit

    fit(job)
    os._exit(0)  # The keeper ends Ray's processes sooner than Ray does.


def _on_cluster(job: TrainingJob) -> None:
    from twotower_training.ray.torch_trainer import fit

    ray.init()
    fit(job)


if __name__ == "__main__":
    job = TrainingJob.model_validate_json(sys.argv[1])
    if scratch := sys.argv[2:]:
        _embedded(job, *scratch)
    else:
        _on_cluster(job)
