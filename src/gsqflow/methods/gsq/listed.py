"""Trainable codes whose candidates are listed for each vector: those of tables and codebooks."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gsqflow.formats.grid import Listed
from gsqflow.methods.gsq.sampler import FusedCodes, GumbelCodes, probabilities_of
from gsqflow.methods.gsq.step import Step

if TYPE_CHECKING:
    from gsqflow.methods.gsq.listed_kernels import ListedRelaxation


def blend(probabilities: Tensor, choices: Tensor) -> Tensor:
    """Return the `[vectors, size]` soft codes, from choices of `[candidates, size, vectors]`."""
    soft = choices[0] * probabilities[0]
    for choice, probability in zip(choices[1:], probabilities[1:], strict=True):
        soft.addcmul_(choice, probability)
    return soft.T


class ListedCodes(GumbelCodes):
    """In PyTorch, a cache-sized chunk at a time. It keeps only each draw's probabilities."""

    @property
    def _choices(self) -> Tensor:
        assert isinstance(self._candidates, Listed)
        return self._candidates.choices

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        soft = scales.new_empty(self.logits.shape[1], self.vector)
        self._draws: list[tuple[slice, Tensor, Tensor]] = []
        for own, noise in self._chunks(step):
            chances = probabilities_of(self.logits[:, own].float(), noise, step.kappa, step.tau)
            soft[own] = blend(chances, self._choices[..., own].float())
            self._draws.append((own, chances, noise))
        self._soft = soft.view(-1, self._place.group_size)
        return (self._soft * scales.unsqueeze(1)).to(dtype)

    def update(self, gradient: Tensor, scales: Tensor, step: Step, rate: float) -> Tensor:
        pulls = self._pulls(gradient, scales, step)
        for own, chances, noise in self._draws:
            self._step(own, self._grad_logits(own, chances, pulls), noise, step.rate_share * rate)
        return self._soft.mul_(gradient).sum(-1)

    def _add_gradient(self, sums: Tensor, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        pulls = self._pulls(gradient, scales, step)
        for own, chances, _ in self._draws:
            sums[:, own] += self._grad_logits(own, chances, pulls)
        return self._soft.mul_(gradient).sum(-1)

    def _pulls(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        return (gradient * (scales * (step.kappa / step.tau)).unsqueeze(1)).view(-1, self.vector)

    def _grad_logits(self, own: slice, chances: Tensor, pulls: Tensor) -> Tensor:
        along = self._choices[..., own].float().mul_(pulls[own].T.contiguous()).sum(1)
        return along.sub_((along * chances).sum(0)).mul_(chances)


class FusedListedCodes(FusedCodes):
    @cached_property
    def _kernels(self) -> "ListedRelaxation":
        from gsqflow.methods.gsq import listed_kernels  # late, since Triton may be absent

        assert isinstance(self._candidates, Listed)
        first = self._place.first + self._place.start // self.vector
        return listed_kernels.ListedRelaxation(
            self.logits, self._candidates.choices, self._place.group_size, first
        )
