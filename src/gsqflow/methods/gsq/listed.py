"""Trainable codes whose candidates are listed for each vector: those of tables and codebooks."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Listed
from gsqflow.methods.gsq.sampler import GumbelCodes, gumbel_softmax
from gsqflow.methods.gsq.step import Step


class ListedCodes(GumbelCodes):
    """Listed candidates in PyTorch, keeping only each draw's probabilities.

    All goes a chunk at a time and in one type, since anything else is several times slower.
    """

    @cached_property
    def _codes(self) -> Tensor:
        """The last draw's soft codes as `[groups, size]`, until their gradient replaces them."""
        size = self._place.group_size
        groups = self.logits.shape[1] * self.vector // size
        return self.logits.new_empty(groups, size, dtype=torch.float32)

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        self._draws: list[tuple[slice, Tensor, Tensor]] = []
        for part, noise in self._chunks(step):
            logits = self.logits[:, part].float()
            probabilities = gumbel_softmax(logits, noise, step.kappa, step.tau)
            soft = _sum_of_products(self._choices(part), probabilities)
            self._codes.view(-1, self.vector)[part] = soft.T
            self._draws.append((part, probabilities, noise))
        weights = torch.empty_like(self._codes, dtype=dtype)
        for rows in self._rows():
            weights[rows] = self._codes[rows] * scales[rows].unsqueeze(1)
        return weights

    def update(self, gradient: Tensor, scales: Tensor, step: Step, lr: float) -> Tensor:
        grad_scale = self._back_to_codes(gradient, scales, step)
        for part, grad_logits, noise in self._back_to_logits():
            self._lion_step(part, grad_logits, noise, step.lr_fraction * lr)
        return grad_scale

    def accumulate(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        grad_scale = self._back_to_codes(gradient, scales, step)
        for part, grad_logits, _ in self._back_to_logits():
            self._sums[:, part] += grad_logits
        return grad_scale

    def _back_to_codes(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        """Leave the codes' gradient, times the softmax's gain, in `_codes`. Return the scales'."""
        grad_scale, gains = torch.empty_like(scales), scales.unsqueeze(1) * (step.kappa / step.tau)
        for rows in self._rows():
            grad_weights, codes = gradient[rows].float(), self._codes[rows]
            grad_scale[rows] = codes.mul_(grad_weights).sum(-1)
            torch.mul(grad_weights, gains[rows], out=codes)
        return grad_scale

    def _back_to_logits(self) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each chunk of the last draw, with its logits' gradient and its noise."""
        for part, probabilities, noise in self._draws:
            # Back through the blend, and then through the softmax.
            grad_codes = self._codes.view(-1, self.vector)[part].T.contiguous()
            grad_probabilities = _sum_of_products(self._choices(part).transpose(0, 1), grad_codes)
            mean = _sum_of_products(grad_probabilities, probabilities)
            yield part, grad_probabilities.sub_(mean).mul_(probabilities), noise

    def _choices(self, part: slice) -> Tensor:
        """Return the `[candidates, size, vectors]` of a chunk."""
        assert isinstance(self._candidates, Listed)
        return self._candidates.choices[..., part].float()

    def _rows(self) -> list[slice]:
        return cache_sized(len(self._codes), self._codes.device, self._place.group_size)


def _sum_of_products(left: Tensor, right: Tensor) -> Tensor:
    """Sum over the first dimension, which is too short for a reduction to be quick."""
    total = left[0] * right[0]
    for first, second in zip(left[1:], right[1:], strict=True):
        total.addcmul_(first, second)
    return total
