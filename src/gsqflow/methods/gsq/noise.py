"""Gumbel noise for the plain path."""

from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

NOISE_BITS = 23  # the most for which float32 keeps (k + 1/2) / 2^bits strictly below 1


class GumbelNoise:
    """A seeded stream of standard Gumbel noise, for one step.

    Making noise would be half of a CPU's sampling time, so there the draws are slices of one pool,
    at random offsets. Each weight still gets independent noise for each candidate and each step.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self._device = device
        # torch's CPU generator is serial and several times slower than numpy's raw bits.
        self._host = np.random.SFC64(seed)
        self._seed = seed
        self._pool = torch.empty(0)

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(self._device).manual_seed(self._seed)

    def draw(self, shape: torch.Size) -> Tensor:
        if not (count := shape.numel()):
            return torch.empty(shape, device=self._device)
        if self._device.type != "cpu":
            options: dict[str, Any] = {"generator": self._generator, "device": self._device}
            return _gumbel(torch.randint(1 << NOISE_BITS, shape, **options))
        if len(self._pool) < 2 * count:
            words = torch.from_numpy(self._host.random_raw(count).view(np.int32))
            self._pool = _gumbel(words.bitwise_and_((1 << NOISE_BITS) - 1))
        start = int(self._host.random_raw()) % (len(self._pool) - count + 1)
        return self._pool[start : start + count].view(shape)


def _gumbel(bits: Tensor) -> Tensor:
    uniform = bits.float().add_(0.5).mul_(2.0**-NOISE_BITS)
    return uniform.log_().neg_().log_().neg_()
