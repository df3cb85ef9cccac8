"""How a set of channels is rewritten: which are split in two, and how each is scaled."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

# A column's scale is `(x·w)^COST_POWER / w^WEIGHT_POWER`, for its input's size x and its own, w.
COST_POWER, WEIGHT_POWER = 0.2, 0.7
QUIET_INPUT = 0.1  # of the mean, added to each input's mean square, since other text may use it
LARGEST_SCALE = 8.0


@dataclass(frozen=True)
class Usage:
    """The mean squares of some channels' activations, and of the columns that read them."""

    inputs: Tensor
    columns: Tensor

    @property
    def costs(self) -> Tensor:
        """What rounding costs in each channel, with a mean of one."""
        return _unit(self._inputs * self.columns)

    @property
    def scales(self) -> Tensor:
        """The factors that even out the columns, and favor those with large inputs."""
        columns = _unit(self.columns).clamp_min(LARGEST_SCALE**-4).sqrt()
        logs = COST_POWER * (self._inputs.sqrt() * columns).log() - WEIGHT_POWER * columns.log()
        return (logs - logs.mean()).exp().clamp(1 / LARGEST_SCALE, LARGEST_SCALE)

    @property
    def _inputs(self) -> Tensor:
        return _unit(self.inputs) + QUIET_INPUT


@dataclass(frozen=True)
class Channels:
    """Each new channel is `share / scale` times the original one, its `source`.

    The squares of a source's shares add up to one, which keeps both the norm and every product
    with a column of `share · scale` times the original.
    """

    sources: Tensor
    shares: Tensor
    scales: Tensor

    @classmethod
    def padded(cls, width: int, new_width: int, costs: Tensor | None) -> Self:
        """Split the costliest channels to fill the new width. What is left of it holds zeros."""
        sources = torch.arange(new_width).clamp_max(width - 1)
        shares = (torch.arange(new_width) < width).float()
        if costs is not None:
            split = costs.argsort(descending=True, stable=True)[: new_width - width]
            twins = width + torch.arange(len(split))
            sources[twins] = split
            shares[split] = shares[twins] = 0.5**0.5
        return cls(sources, shares, torch.ones(new_width))

    @classmethod
    def unpadded(cls, scales: Tensor) -> Self:
        return cls(torch.arange(len(scales)), torch.ones(len(scales)), scales)

    def scaled(self, scales: Tensor | float) -> "Channels":
        """Return these channels with one scale for all, or one for each original channel."""
        scales = torch.as_tensor(scales)
        spread = scales[self.sources] if scales.ndim else scales.expand(len(self.sources))
        return Channels(self.sources, self.shares, spread)

    def columns(self, matrix: Tensor) -> Tensor:
        """Rewrite a matrix that reads these channels."""
        return matrix[:, self.sources] * (self.shares * self.scales)

    def rows(self, tensor: Tensor, power: float) -> Tensor:
        """Rewrite a matrix or a bias that writes these channels. A gate's `power` is zero."""
        factors = (self.shares / self.scales).pow(power) * self.shares.sign()
        return tensor[self.sources] * factors.view(-1, *[1] * (tensor.ndim - 1))

    def gains(self, gains: Tensor) -> Tensor:
        """Rewrite the gains of a norm that writes these channels.

        Its input is split already, and its mean square is over more channels.
        """
        shrinking = (len(gains) / len(self.sources)) ** 0.5
        return gains[self.sources] * shrinking / self.scales * self.shares.sign()


def _unit(values: Tensor) -> Tensor:
    return values / values.mean().clamp_min(torch.finfo(values.dtype).tiny)
