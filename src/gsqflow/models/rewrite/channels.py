"""How a set of channels is rewritten: which are split in two, and how all are scaled."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


@dataclass(frozen=True)
class Channels:
    """Each new channel is `share / scale` times the original one, its `source`.

    The squares of a source's shares add up to one, which keeps both the norm and every product
    with a column of `share · scale` times the original.
    """

    sources: Tensor
    shares: Tensor
    scale: float

    @classmethod
    def padded(cls, width: int, new_width: int, split: Tensor | None, scale: float = 1.0) -> Self:
        """Give the `split` channels a twin each. What is left of the new width holds zeros."""
        sources = torch.arange(new_width).clamp_max(width - 1)
        shares = (torch.arange(new_width) < width).float()
        if split is not None:
            twins = width + torch.arange(len(split))
            sources[twins] = split.long()
            shares[split.long()] = shares[twins] = 0.5**0.5
        return cls(sources, shares, scale)

    def columns(self, matrix: Tensor) -> Tensor:
        """Rewrite a matrix that reads these channels."""
        return matrix[:, self.sources] * (self.shares * self.scale)

    def rows(self, tensor: Tensor, power: float) -> Tensor:
        """Rewrite a matrix or a bias that writes these channels. A gate's `power` is zero."""
        factors = (self.shares / self.scale).pow(power) * self.shares.sign()
        return tensor[self.sources] * factors.view(-1, *[1] * (tensor.ndim - 1))

    def gains(self, gains: Tensor) -> Tensor:
        """Rewrite the gains of a norm that writes these channels.

        Its input is split already, and its mean square is over more channels.
        """
        shrinking = (len(gains) / len(self.sources)) ** 0.5
        return gains[self.sources] * shrinking / self.scale * self.shares.sign()
