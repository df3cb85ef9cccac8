"""The training loss."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gsqflow.activations.power import EPSILON, token_power

CHANNEL_SEQUENCES = 32  # enough to measure how loud each channel is


class NormalizedError:
    """Each token's relative squared error, by its share. No loud channel dominates it."""

    def __init__(self, channel_powers: Iterable[Tensor]) -> None:
        self._channel_weights = torch.cat(list(channel_powers)).mean(0).clamp_min(EPSILON).rsqrt()

    def __call__(
        self, outputs: Tensor, targets: Tensor, shares: Tensor, background: Tensor | float = 0.0
    ) -> Tensor:
        """Return the mean error. `background` is the power of what the targets are added to."""
        targets = targets.float()
        weights = self._channel_weights / (token_power(targets) + background)
        return (((outputs - targets).square() * weights).mean(-1) * shares).mean()


def plain_error(outputs: Tensor, targets: Tensor, *_: Tensor) -> Tensor:
    return (outputs - targets.float()).square().mean()


def error_named(name: str, channel_powers: Iterable[Tensor]) -> Callable[..., Tensor]:
    """Return the error that `gumbel.loss` names."""
    return plain_error if name == "plain" else NormalizedError(channel_powers)
