"""The Lion optimizer, as a function of tensors so that it can run on slices."""

import torch
from torch import Tensor

BETAS = (0.9, 0.95)
LEAST_FRACTION = 0.01  # of its initial value, for a value that must stay positive
_GOLDEN_RATIO = -1640531535  # 2^32 over it, as an int32: a product's high bits mix all the others


def _direction(momentum: Tensor, gradient: Tensor) -> Tensor:
    """Return the sign of the step, and update `momentum` in place."""
    direction = torch.lerp(gradient, momentum, BETAS[0]).sign_()
    momentum.lerp_(gradient, 1 - BETAS[1])
    return direction


def lion_step(
    parameter: Tensor, momentum: Tensor, gradient: Tensor, lr: float, weight_decay: float
) -> None:
    """Update `parameter` and `momentum` in place."""
    parameter.mul_(1 - lr * weight_decay).add_(_direction(momentum, gradient), alpha=-lr)


def round_stochastically(values: Tensor, noise: Tensor) -> Tensor:
    """Round float32 to bfloat16 without bias, or steps below half its spacing would be lost.

    The random bits are hashed from `noise`, any random float32 values.
    """
    dither = (noise.view(torch.int32) * _GOLDEN_RATIO >> 16) & 0xFFFF
    return ((values.view(torch.int32) + dither) & -0x10000).view(torch.float32).bfloat16()


class LionParameter:
    """A tensor whose Lion steps are, if `relative`, proportional to its initial magnitude."""

    def __init__(
        self,
        initial: Tensor,
        relative: bool = True,
        positive: bool = False,
        magnitude: Tensor | None = None,
    ) -> None:
        """A `magnitude` takes the place of the tensor's own."""
        self._initial = initial.float()
        magnitude = self._initial.abs() if magnitude is None else magnitude
        self._magnitude = magnitude if relative else torch.ones_like(self._initial)
        self._least_change = (
            (LEAST_FRACTION - 1) * self._initial / self._magnitude if positive else None
        )
        self.change = torch.zeros_like(self._initial)
        self.momentum = torch.zeros_like(self._initial)

    @property
    def value(self) -> Tensor:
        return torch.addcmul(self._initial, self._magnitude, self.change)

    def update(self, gradient: Tensor, lr: float | Tensor) -> None:
        """Take a step, given the gradient by `value`."""
        self.change.sub_(_direction(self.momentum, gradient).mul_(lr))
        if self._least_change is not None:
            self.change.clamp_(min=self._least_change)
