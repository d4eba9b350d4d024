"""Adam for the networks, and Adagrad for just the table rows that a step read."""

import torch
from torch import Tensor

from twotower_core.model.towers import Towers
from twotower_core.spec.learning import Training

_PRIOR_EVIDENCE = 0.15  # Keeps a faint first gradient from moving a row by a whole step.
_BETAS = (0.9, 0.99)


class Optimizer:
    """Updates the towers. The networks' weights become views of one vector, for speed."""

    def __init__(self, towers: Towers, settings: Training) -> None:
        self.towers, self.settings = towers, settings
        self.parameters = list(towers.parameters())
        self.weights = torch.nn.utils.parameters_to_vector(self.parameters).detach()
        torch.nn.utils.vector_to_parameters(self.weights, self.parameters)
        self.mean = torch.zeros_like(self.weights)
        self.square = torch.zeros_like(self.weights)
        self.steps = torch.zeros(())

    def state(self) -> dict[str, Tensor]:
        """All that a step changes. Copy into these tensors to go back to an earlier state."""
        names = ("weights", "mean", "square", "steps")
        return {"table": self.towers.table, "evidence": self.towers.evidence} | {
            name: getattr(self, name) for name in names
        }

    def gradients(self, loss: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient of the networks, as one vector, and that of the rows in `table`."""
        *networks, rows = torch.autograd.grad(
            loss, [*self.parameters, table], materialize_grads=True
        )
        return torch.cat([each.flatten() for each in networks]), rows

    def step(self, networks: Tensor, rows: Tensor, row_gradient: Tensor, rate: float) -> None:
        """Update the networks and some distinct rows. `rate` scales both learning rates."""
        steps = float(self.steps.add_(1))
        self.mean.lerp_(networks, 1 - _BETAS[0])
        self.square.lerp_(networks.square(), 1 - _BETAS[1])
        unbiased = (1 - _BETAS[1] ** steps) ** 0.5 / (1 - _BETAS[0] ** steps)
        spread = self.square.sqrt().add_(1e-8)
        step = rate * self.settings.learning_rate * unbiased
        self.weights.addcdiv_(self.mean, spread, value=-step)

        self.towers.evidence.index_add_(0, rows, row_gradient.square().mean(1))
        spread = self.towers.evidence[rows].add_(_PRIOR_EVIDENCE).sqrt_()
        step = rate * self.settings.embedding_learning_rate
        self.towers.table.index_add_(0, rows, row_gradient / spread[:, None], alpha=-step)
