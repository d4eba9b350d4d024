import torch
from torch.nn import functional as F

from twotower_core.model.layers import sum_bags


def test_the_fast_gradients_are_torchs_own():
    torch.manual_seed(0)
    table, weights = torch.randn(5, 3, requires_grad=True), torch.rand(6, requires_grad=True)
    rows, offsets = torch.tensor([4, 0, 0, 2, 4, 1]), torch.tensor([0, 3, 3, 6])
    plain = F.embedding_bag(rows, table, offsets[:-1], mode="sum", per_sample_weights=weights)
    ours, theirs = (
        torch.autograd.grad(sums.square().sum(), [table, weights])
        for sums in (sum_bags(table, rows, offsets, weights), plain)
    )
    torch.testing.assert_close(ours, theirs)
