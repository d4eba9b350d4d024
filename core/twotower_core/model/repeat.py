"""The repeat term: how likely a user is to choose an item again, and how much it says of taste.

A habit is one user's past events with one item.
Shapes: B requests, N items, P habits, D dimensions.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from twotower_core.model.event_features import EVENT_FEATURES
from twotower_core.model.history_features import HABIT_FEATURES, HistoryFeatures
from twotower_core.model.layers import on_device, starting_at, sum_bags
from twotower_core.model.popularity import COUNTS

HEADS = 3
HIDDEN = 32

# A kernel counts events, discounting each by its event features. Learning starts from these rates.
# The first `HEADS` start off the attention heads, and the next one the bonus.
KERNELS: tuple[dict[str, float], ...] = (
    {"events": 4},
    {"hours": 1, "events": 1},
    {"months": 2},
    {"days": 2},
    {"months": 6},
    {"many events": 4},
    {"time of day": 3, "days": 1},
    {"part of day": 5, "weekend": 1, "days": 1},
    {"weekday": 2, "part of day": 2, "months": 2},
    {"spot": 2, "days": 1},
    {"district": 4, "days": 1},
    {"previous item": 4, "days": 1},
)


class Repeat(NamedTuple):
    """Each habit's bonus, as a linear function of the inner product.

    Taste and popularity say less about an item that the user knows, so the gain may undo them.
    """

    constant: Tensor  # [P]
    gain: Tensor

    def bonus(self, inner: Tensor) -> Tensor:
        """The bonuses, given the inner product of each habit's query and item."""
        return self.constant.addcmul(self.gain, inner)


class RepeatScorer(nn.Module):
    """Gives each habit a repeat bonus, and the attention with which the history is pooled."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        rates = [[kernel.get(name, 0.05) for kernel in KERNELS] for name in EVENT_FEATURES]
        self.log_rates = nn.Parameter(torch.tensor(rates).log())
        self.from_taste = nn.Linear(dimensions, HIDDEN, bias=False)
        self.from_popularity = nn.Linear(COUNTS, HIDDEN, bias=False)
        self.first = nn.Linear(len(HABIT_FEATURES) + len(KERNELS), HIDDEN)
        self.second = nn.Linear(HIDDEN, HIDDEN)
        self.last = starting_at([3, -0.3] + [0] * HEADS, HIDDEN, 0.3)
        direct = torch.zeros(len(KERNELS), 2 + HEADS)
        direct[HEADS, 0], direct[:HEADS, 2:] = 1, 2 * torch.eye(HEADS)
        self.direct = nn.Parameter(direct)

    def item_bias(self, taste: Tensor, popularity: Tensor) -> Tensor:
        """`[N, HIDDEN]`: each item's part of the first layer's bias."""
        item_bias: Tensor = self.from_taste(taste) + self.from_popularity(
            popularity[:, :COUNTS] / 2
        )
        return item_bias

    def counts(self, habits: HistoryFeatures) -> tuple[Tensor, ...]:
        """Every kernel's log count: `[P, KERNELS]` by habit, and `[B, KERNELS]` by request."""
        rates = self.log_rates
        per_event, *bags = on_device(
            rates, habits.per_event, habits.events, habits.starts, habits.weight
        )
        counts = sum_bags((per_event @ -rates.exp()).exp_(), *bags)
        return ((counts + 1e-3).log() * 0.5).split_with_sizes(
            [len(habits.rows), len(habits.per_request)]
        )

    def score(self, features: Tensor, counts: Tensor, bias: Tensor) -> tuple[Repeat, Tensor]:
        """The bonuses, and `[HEADS, P]` attention logits. `bias` is from the item and request."""
        hidden = self.first(torch.cat([features, counts], 1)).add_(bias).relu_()
        out = self.last(self.second(hidden).relu_()).addmm_(counts, self.direct).T
        return Repeat(out[0], out[1]), out[2:]
