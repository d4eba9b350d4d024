"""The Ray driver: `python -m twotower_training.ray.driver JOB [SCRATCH]`.

With a scratch folder it starts a Ray of its own there, and must be a `child_process` under
`private_ray`.
Without one it is the entry point of a job on an existing cluster.
"""

import importlib
import os
import sys
import threading

import ray

from twotower_training.ray.job import TrainingJob


def _embedded(job: TrainingJob, scratch: str) -> None:
    # A Ray made for one job has no use for these, and each costs a process or its imports.
    os.environ.update(
        RAY_TRAIN_ENABLE_PREEMPTION_WATCHER="0",
        RAY_TRAIN_METRICS_ENABLED="0",
        RAY_enable_worker_prestart="0",
        RAY_prestart_worker_first_driver="0",
    )
    # Importing torch and Ray Train takes about as long as Ray takes to start.
    importing = threading.Thread(target=importlib.import_module, args=["ray.train.torch"])
    importing.start()
    ray.init(
        address="local",
        num_cpus=job.workers + 1,  # It is also how many processes Ray starts at once.
        object_store_memory=100 << 20,
        include_dashboard=False,
        _temp_dir=scratch,
    )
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
