"""Trainable codes whose candidates are listed for each vector: those of tables and codebooks."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gsqflow.formats.grid import Listed
from gsqflow.methods.gsq.sampler import FusedCodes, GumbelCodes, gumbel_softmax
from gsqflow.methods.gsq.step import Step

if TYPE_CHECKING:
    from gsqflow.methods.gsq.listed_kernels import ListedRelaxation


def _blend(probabilities: Tensor, choices: Tensor) -> Tensor:
    """Return the `[vectors, size]` soft codes, from choices of `[candidates, size, vectors]`."""
    soft = choices[0] * probabilities[0]
    for choice, probability in zip(choices[1:], probabilities[1:], strict=True):
        soft.addcmul_(choice, probability)
    return soft.T


class ListedCodes(GumbelCodes):
    """Listed candidates in PyTorch, a chunk at a time, keeping only each draw's probabilities."""

    @property
    def _choices(self) -> Tensor:
        assert isinstance(self._candidates, Listed)
        return self._candidates.choices

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        soft = scales.new_empty(self.logits.shape[1], self.vector)
        self._draws: list[tuple[slice, Tensor, Tensor]] = []
        for part, noise in self._chunks(step):
            logits = self.logits[:, part].float()
            probabilities = gumbel_softmax(logits, noise, step.kappa, step.tau)
            soft[part] = _blend(probabilities, self._choices[..., part].float())
            self._draws.append((part, probabilities, noise))
        self._soft = soft.view(-1, self._place.group_size)
        return (self._soft * scales.unsqueeze(1)).to(dtype)

    def update(self, gradient: Tensor, scales: Tensor, step: Step, lr: float) -> Tensor:
        grad_codes = self._grad_codes(gradient, scales, step)
        for part, probabilities, noise in self._draws:
            grad_logits = self._grad_logits(part, probabilities, grad_codes)
            self._lion_step(part, grad_logits, noise, step.lr_fraction * lr)
        return self._soft.mul_(gradient).sum(-1)

    def _add_gradient(self, sums: Tensor, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        grad_codes = self._grad_codes(gradient, scales, step)
        for part, probabilities, _ in self._draws:
            sums[:, part] += self._grad_logits(part, probabilities, grad_codes)
        return self._soft.mul_(gradient).sum(-1)

    def _grad_codes(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        """Return the gradient by the soft codes, already times the softmax's `kappa / tau`."""
        return (gradient * (scales * (step.kappa / step.tau)).unsqueeze(1)).view(-1, self.vector)

    def _grad_logits(self, part: slice, probabilities: Tensor, grad_codes: Tensor) -> Tensor:
        """Backpropagate through the blend, and then through the softmax."""
        choices = self._choices[..., part].float()
        grad_probabilities = choices.mul_(grad_codes[part].T.contiguous()).sum(1)
        mean = (grad_probabilities * probabilities).sum(0)
        return grad_probabilities.sub_(mean).mul_(probabilities)


class FusedListedCodes(FusedCodes):
    """Listed candidates in Triton kernels."""

    @cached_property
    def _kernels(self) -> "ListedRelaxation":
        from gsqflow.methods.gsq import listed_kernels  # late, since Triton may be absent

        assert isinstance(self._candidates, Listed)
        first = self._place.first + self._place.start // self.vector
        return listed_kernels.ListedRelaxation(
            self.logits, self._candidates.choices, self._place.group_size, first
        )
