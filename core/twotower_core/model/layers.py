"""The small pieces that the networks are made of."""

from typing import Any

import torch
from numpy.typing import NDArray
from scipy.sparse import csc_array
from torch import Tensor, nn
from torch.nn import functional as F


def on_device(beside: Tensor, *arrays: NDArray[Any]) -> list[Tensor]:
    tensors = list(map(torch.from_numpy, arrays))
    return tensors if beside.is_cpu else [each.to(beside.device) for each in tensors]


def unit(vectors: Tensor) -> Tensor:
    return vectors * (vectors * vectors).sum(-1, keepdim=True).add_(1e-12).rsqrt_()


def starting_at(outputs: list[float], inputs: int, spread: float) -> nn.Linear:
    """A layer that gives about these outputs until it has learned better."""
    layer = nn.Linear(inputs, len(outputs))
    layer.weight.data *= spread
    layer.bias.data = torch.tensor(outputs, dtype=torch.float32)
    return layer


def sum_bags(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """For each run of the ragged `rows`, the weighted sum of those rows of `table`."""
    if table.requires_grad and table.is_cpu and len(rows):
        sums: Tensor = _SumBags.apply(table, rows, offsets, weights)
        return sums
    return _sum_bags(table, rows, offsets, weights)


def _sum_bags(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return F.embedding_bag(
        rows, table, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


class _SumBags(torch.autograd.Function):
    """`sum_bags` with a sparse product as its backward pass, ten times faster than torch's."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(table, rows, offsets, weights)
        return _sum_bags(table.detach(), rows, offsets, weights.detach())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, Tensor | None]:
        table, rows, offsets, weights = ctx.saved_tensors
        entries = weights.detach().numpy(), rows.numpy(), offsets.numpy()
        bags = csc_array(entries, (len(table), len(gradient)))
        of_weights = None
        if ctx.needs_input_grad[3]:
            of_weights = torch.ops.aten._embedding_bag_per_sample_weights_backward(
                gradient, table, rows, offsets, rows[:0], 0
            )
        return torch.from_numpy(bags @ gradient.numpy()), None, None, of_weights
