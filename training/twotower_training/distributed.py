"""What workers tell each other. Outside a process group there is only one."""

import torch
from torch import Tensor
from torch import distributed as dist
from torch.nn import functional as F


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def total(values: Tensor) -> Tensor:
    """The sum over workers, in place."""
    if count() > 1:
        dist.all_reduce(values)
    return values


def agreed(decision: bool, device: torch.device) -> bool:
    """The first worker's decision, so that rounding can never make some go on and others stop."""
    flag = torch.tensor(int(decision), device=device)
    if count() > 1:
        dist.broadcast(flag, 0)
    return bool(flag)


def merged(rows: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct table rows that any worker read, and their summed gradients."""
    if count() == 1:
        return rows, gradient
    sizes = rows.new_zeros(count())
    sizes[rank()] = len(rows)
    lengths = total(sizes).tolist()
    spare = max(lengths) - len(rows)

    def gathered(padded: Tensor) -> Tensor:
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded)
        return torch.cat([part[:length] for part, length in zip(parts, lengths, strict=True)])

    rows, position = gathered(F.pad(rows, (0, spare))).unique(return_inverse=True)
    gradients = gathered(F.pad(gradient, (0, 0, 0, spare)))
    return rows, gradient.new_zeros(len(rows), gradient.shape[1]).index_add_(0, position, gradients)
