"""Ray Train's `TorchTrainer`, on the Ray that this process is connected to."""

from functools import partial
from typing import Any

import ray
import torch
from ray.train import CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from twotower_core.privacy import LOOPBACK
from twotower_training.ray.job import TrainingJob
from twotower_training.ray.process_group import OneMachineConfig, bind_gloo_to_node
from twotower_training.ray.storage import for_arrow
from twotower_training.ray.worker import work

RESTARTS = 3


def fit(job: TrainingJob) -> None:
    """Run the job's workers to the end, starting them again from a checkpoint if one dies."""
    on_loopback = all(node["NodeManagerAddress"] == LOOPBACK for node in ray.nodes())
    torch_config: Any = OneMachineConfig() if on_loopback or job.workers == 1 else ClusterConfig()
    TorchTrainer(
        partial(work, job),
        torch_config=torch_config,
        scaling_config=ScalingConfig(num_workers=job.workers, use_gpu=_uses_gpus(job)),
        run_config=RunConfig(
            name="checkpoints",
            storage_filesystem=for_arrow(job.storage),
            storage_path=job.storage._strip_protocol(job.work),
            failure_config=FailureConfig(max_failures=RESTARTS),
            checkpoint_config=CheckpointConfig(num_to_keep=1),
        ),
    ).fit()


class ClusterConfig(TorchConfig):
    """`TorchConfig`, with each worker listening where the other nodes can reach it."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _ClusterBackend


class _ClusterBackend(TorchConfig().backend_cls):  # type: ignore[misc]
    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        worker_group.execute(bind_gloo_to_node)
        super().on_start(worker_group, backend_config)


def _uses_gpus(job: TrainingJob) -> bool:
    """A job that insists on GPUs waits for them, since a cluster may add nodes on demand."""
    if job.device != "auto":
        return job.device == "cuda"
    return torch.backends.cuda.is_built() and ray.cluster_resources().get("GPU", 0) >= job.workers
