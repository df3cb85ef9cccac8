"""The block's training loss."""

from collections.abc import Iterable

import torch
from torch import Tensor

EPSILON = 1e-12


def _token_power(targets: Tensor) -> Tensor:
    return targets.square().mean(-1, keepdim=True).clamp_min(EPSILON)


class NormalizedError:
    """Squared error in which neither a loud token nor a loud channel dominates."""

    def __init__(self, targets: Iterable[Tensor]) -> None:
        """Measure the channels' loudness on `[sequences, length, width]` batches."""
        power = torch.cat([(batch.square() / _token_power(batch)).mean(1) for batch in targets])
        self._channel_weights = power.mean(0).clamp_min(EPSILON).rsqrt()

    def __call__(self, outputs: Tensor, targets: Tensor) -> Tensor:
        weights = self._channel_weights / _token_power(targets)
        return ((outputs - targets).square() * weights).mean()
