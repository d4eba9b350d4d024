"""Ray Train's `TorchTrainer`, on the Ray that this process is connected to."""

from functools import partial
from typing import Any

import ray
import torch
from pyarrow.fs import FSSpecHandler, PyFileSystem
from ray.data._internal.cluster_autoscaler import default_autoscaling_coordinator
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

from twotower_core.privacy import LOOPBACK
from twotower_training.ray.job import TrainingJob
from twotower_training.ray.worker import OneMachineConfig, work

RESTARTS = 3


def fit_on_cluster(job: TrainingJob) -> None:
    on_loopback = all(node["NodeManagerAddress"] == LOOPBACK for node in ray.nodes())
    one_machine = on_loopback or job.workers == 1
    _fit(job, TorchTrainer, OneMachineConfig() if one_machine else TorchConfig())


def fit_on_one_machine(job: TrainingJob) -> None:
    # The controller would start this actor itself, but only once it is up, and then wait for it.
    default_autoscaling_coordinator.get_or_create_autoscaling_coordinator()
    _fit(job, _ThrowawayTrainer, OneMachineConfig())


class _ThrowawayTrainer(TorchTrainer):
    """Leaves out two actors, each a second's work to start: one hands out Ray datasets, which we
    do not use, and one tidies up a cluster that outlives its driver, which ours does not."""

    def _create_default_callbacks(self) -> list[Any]:
        needless = ("DatasetsCallback", "PlacementGroupCleanerCallback")
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [callback for callback in callbacks if type(callback).__name__ not in needless]


def _fit(job: TrainingJob, trainer_class: type[TorchTrainer], torch_config: Any) -> None:
    trainer_class(
        partial(work, job),
        torch_config=torch_config,
        scaling_config=ScalingConfig(num_workers=job.workers, use_gpu=_has_gpus(job.workers)),
        run_config=RunConfig(
            name="checkpoints",
            storage_filesystem=PyFileSystem(FSSpecHandler(job.storage)),
            storage_path=job.storage._strip_protocol(job.work),
            failure_config=FailureConfig(max_failures=RESTARTS),
            checkpoint_config=CheckpointConfig(num_to_keep=1),
        ),
    ).fit()


def _has_gpus(count: int) -> bool:
    return torch.backends.cuda.is_built() and ray.cluster_resources().get("GPU", 0) >= count
