"""The Lion optimizer, as a function of tensors so that it can run on slices."""

import torch
from torch import Tensor

BETAS = (0.9, 0.95)


def lion_step(
    parameter: Tensor, momentum: Tensor, gradient: Tensor, rate: float, weight_decay: float = 0.0
) -> None:
    """Update `parameter` and `momentum` in place."""
    direction = torch.lerp(gradient, momentum, BETAS[0]).sign_()
    parameter.mul_(1 - rate * weight_decay).add_(direction, alpha=-rate)
    momentum.lerp_(gradient, 1 - BETAS[1])


class RelativeParameter:
    """A tensor whose Lion steps are proportional to its starting magnitude."""

    def __init__(self, start: Tensor) -> None:
        self._start = start.float()
        self.change = torch.zeros_like(self._start)
        self.momentum = torch.zeros_like(self._start)

    @property
    def value(self) -> Tensor:
        return torch.addcmul(self._start, self._start.abs(), self.change)

    def update(self, gradient: Tensor, rate: float) -> None:
        lion_step(self.change, self.momentum, gradient, rate)
