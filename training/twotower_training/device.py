"""Whether some prepared examples are learned from on CPUs or on GPUs."""

from pathlib import Path

import torch

from twotower_core.errors import InputError
from twotower_core.spec.learning import Device
from twotower_training.examples.dataset import read_parts, read_settings

FEWEST_GPU_SESSIONS = 50_000  # A CPU learns from fewer in seconds, and reproducibly.


def wanted_device(folder: Path) -> Device:
    """`training.device`, in which `auto` has become `cpu` if the log is small."""
    device = read_settings(folder).device
    if device == "auto" and sum(part.sessions for part in read_parts(folder)) < FEWEST_GPU_SESSIONS:
        return "cpu"
    return device


def local_device(folder: Path, workers: int) -> Device:
    """`cpu` or `cuda`, for so many workers on this machine."""
    wanted = wanted_device(folder)
    if wanted == "cpu":
        return wanted
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if gpus >= workers:
        return "cuda"
    if wanted == "cuda":
        raise InputError(
            f"`training.device: cuda` needs a GPU for each of {workers} worker(s), and PyTorch "
            f"{torch.__version__} finds {gpus} on this machine. Check the driver and that PyTorch "
            "is a CUDA build, or leave the key out."
        )
    return "cpu"
