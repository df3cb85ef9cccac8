"""The relaxation of a choice between two neighbouring codes, in PyTorch.

Their logits are opposite, and Lion keeps them so. Holding only the upper code's turns the softmax
into a sigmoid, with a third of the work of three candidates.
"""

from dataclasses import replace

import torch
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Pair
from gsqflow.methods.gsq.logits import Logits
from gsqflow.methods.gsq.sampler import GumbelCodes, Place
from gsqflow.methods.gsq.step import Step


class PairCodes(GumbelCodes):
    def __init__(self, initial: Logits, place: Place, state: torch.dtype = torch.float32) -> None:
        lower, upper = initial.values
        super().__init__(replace(initial, values=(upper - lower).unsqueeze(0) / 2), place, state)
        assert isinstance(initial.candidates, Pair) and initial.candidates.origins is not None
        self._lower = initial.candidates.origins.view(-1, place.group_size)
        # The upper code's probability in the last draw, until its logit's gradient replaces it.
        self._drawn = torch.empty_like(self._lower, dtype=torch.float32)
        self._draws: list[tuple[slice, Tensor | None]] = []

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        self._draws = []
        for part, noise in self._chunks(step):
            log_odds = torch.sub(noise[1], noise[0], out=self._drawn.view(-1)[part])
            log_odds.add_(self.logits[0, part], alpha=2 * step.kappa).mul_(1 / step.tau).sigmoid_()
            self._draws.append((part, None if self.logits.dtype == torch.float32 else noise))
        weights = torch.empty_like(self._drawn, dtype=dtype)
        for rows in self._rows():
            weights[rows] = self._soft(rows).mul_(scales[rows].unsqueeze(1))
        return weights

    def update(self, gradient: Tensor, scales: Tensor, step: Step, lr: float) -> Tensor:
        grad_scale = self._backward(gradient, scales, step)
        for part, noise in self._draws:
            self._lion_step(part, self._drawn.view(1, -1)[:, part], noise, step.lr_fraction * lr)
        return grad_scale

    def hard(self) -> Tensor:
        return self._lower + (self.logits > 0).view_as(self._lower)

    def accumulate(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        grad_scale = self._backward(gradient, scales, step)
        self._sums.add_(self._drawn.view(1, -1))
        return grad_scale

    def _backward(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        """Leave the logits' gradient in `_drawn`, and return that by the scales."""
        grad_scale, gains = torch.empty_like(scales), scales.unsqueeze(1) * (step.kappa / step.tau)
        for rows in self._rows():
            grad_weights, p = gradient[rows].float(), self._drawn[rows]
            grad_scale[rows] = self._soft(rows).mul_(grad_weights).sum(-1)
            # The sigmoid's derivative is p - p².
            p.addcmul_(p, p, value=-1).mul_(grad_weights).mul_(gains[rows])
        return grad_scale

    def _soft(self, rows: slice) -> Tensor:
        return self._lower[rows].float().add_(self._drawn[rows])

    def _rows(self) -> list[slice]:
        return cache_sized(len(self._drawn), self._drawn.device, self._place.group_size)
