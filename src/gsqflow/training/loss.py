"""The training loss."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from gsqflow.activations.power import EPSILON, token_power

CHANNEL_SEQUENCES = 32  # enough to measure how loud each channel is


class NormalizedError:
    """Squared error in which neither a loud token nor a loud channel dominates."""

    def __init__(self, channel_powers: Iterable[Tensor], robust: bool = False) -> None:
        """`robust` takes `log(1 + error)` for each token.

        Losing an attention sink costs about 1, and a false one hundreds. Without the logarithm,
        a coarse grid does best by making no sinks at all, which ruins the layers after it.
        """
        power, self._robust = torch.cat(list(channel_powers)), robust
        self._channel_weights = power.mean(0).clamp_min(EPSILON).rsqrt()

    def __call__(
        self, outputs: Tensor, targets: Tensor, background: Tensor | float = 0.0
    ) -> Tensor:
        """Return the mean error. `background` is the power of what the targets are added to."""
        targets = targets.float()
        weights = self._channel_weights / (token_power(targets) + background)
        errors = (outputs - targets).square() * weights
        return errors.mean(-1).log1p().mean() if self._robust else errors.mean()


def plain_error(outputs: Tensor, targets: Tensor, _background: Tensor | float = 0.0) -> Tensor:
    return (outputs - targets.float()).square().mean()


def error_named(name: str, channel_powers: Iterable[Tensor]) -> Callable[..., Tensor]:
    """Return the error that `gumbel.loss` names."""
    return plain_error if name == "plain" else NormalizedError(channel_powers, name == "robust")
