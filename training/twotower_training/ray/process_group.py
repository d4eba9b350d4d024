"""How workers find each other to form PyTorch's process group.

Nothing here imports torch on loading, so Ray's controller does without it on one machine.
"""

import os
import uuid
from tempfile import gettempdir
from typing import Any

import psutil
import ray.train
import ray.util
from ray.train.backend import Backend, BackendConfig


class OneMachineConfig(BackendConfig):
    """Stands in for `TorchConfig`, whose TCP store listens on every interface."""

    backend: str | None = None  # TorchTrainer sets it to gloo or nccl.

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileRendezvous


def bind_gloo_to_node() -> None:
    """Have gloo listen on the interface of this Ray node's address, unless the user named one.

    By itself it takes the address of the host's name, which Debian and Ubuntu put on loopback.
    """
    node = ray.util.get_node_ip_address()
    for interface, addresses in psutil.net_if_addrs().items():
        if any(each.address == node for each in addresses):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


class _FileRendezvous(Backend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if len(worker_group) > 1:
            file = f"{gettempdir()}/rendezvous-{uuid.uuid4().hex}"
            worker_group.execute(_join, file, backend_config.backend)


def _join(file: str, backend: str) -> None:
    import torch.distributed

    context = ray.train.get_context()
    torch.distributed.init_process_group(
        backend,
        f"file://{file}",
        rank=context.get_world_rank(),
        world_size=context.get_world_size(),
    )
