"""Trainable codes: the Gumbel-Softmax relaxation and its hand-written gradient."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gsqflow.quant.chunks import cache_sized
from gsqflow.quant.grid import Grid
from gsqflow.quant.lion import lion_step

PRIOR_STRENGTH = 0.03
WEIGHT_DECAY = 1.0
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
        self._generator = torch.Generator(device).manual_seed(seed)
        self._pool = torch.empty(0)

    def draw(self, shape: torch.Size) -> Tensor:
        count = shape.numel()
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


def relax(
    logits: Tensor, candidates: Tensor, noise: Tensor, kappa: float, tau: float
) -> tuple[Tensor, Tensor]:
    """Return the soft codes `[n]` and their derivatives by the logits `[candidates, n]`."""
    probabilities = torch.add(noise, logits, alpha=kappa).div_(tau).softmax(0)
    soft = candidates @ probabilities
    return soft, (candidates.unsqueeze(1) - soft).mul_(probabilities).mul_(kappa / tau)


class GumbelCodes:
    """The logits of one weight matrix's codes, with their optimizer state."""

    def __init__(self, codes: Tensor, unrounded: Tensor, grid: Grid) -> None:
        self._shape = codes.shape
        # A small grid is trained whole, a larger one as shifts from the starting code.
        whole = grid.high - grid.low < 4
        shifts = range(grid.low, grid.high + 1) if whole else (-1, 0, 1)
        self._shifts = torch.tensor(shifts, dtype=torch.float32, device=codes.device)
        self._origin = torch.zeros_like(codes).flatten() if whole else codes.flatten()
        self._chunks = cache_sized(codes.numel(), codes.device)

        candidates = self._origin + self._shifts.unsqueeze(1)
        valid = (candidates >= grid.low) & (candidates <= grid.high)
        logits = candidates.sub_(unrounded.flatten()).square_().mul_(-PRIOR_STRENGTH)
        logits -= (logits * valid).sum(0) / valid.sum(0)
        # Minus infinity has probability zero, so no gradient, and no step moves it.
        self.logits = logits.masked_fill_(~valid, -torch.inf)
        self.momentum = torch.zeros_like(logits)
        self._derivatives = torch.empty_like(logits)

    def sample(self, noise: GumbelNoise, kappa: float, tau: float) -> Tensor:
        """Draw soft codes. `update` takes the gradient by this draw."""
        soft = self._origin.float()
        for chunk in self._chunks:
            logits = self.logits[:, chunk]
            shift, self._derivatives[:, chunk] = relax(
                logits, self._shifts, noise.draw(logits.shape), kappa, tau
            )
            soft[chunk] += shift
        return soft.view(self._shape)

    def update(self, soft_gradient: Tensor, rate: float) -> None:
        soft_gradient = soft_gradient.flatten()
        for chunk in self._chunks:
            gradient = self._derivatives[:, chunk] * soft_gradient[chunk]
            lion_step(self.logits[:, chunk], self.momentum[:, chunk], gradient, rate, WEIGHT_DECAY)

    def hard(self) -> Tensor:
        best = self.logits.max(0).indices
        return (self._origin + self._shifts[best]).to(torch.int8).view(self._shape)
