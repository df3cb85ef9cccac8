"""Trainable codes whose candidates are listed for each vector: those of tables and codebooks."""

from collections.abc import Iterator

import torch
from torch import Tensor

from gsqflow.formats.grid import Listed
from gsqflow.methods.gsq.sampler import GumbelCodes, gumbel_softmax
from gsqflow.methods.gsq.step import Step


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
        for part, grad_logits, noise in self._backward(gradient, scales, step):
            self._lion_step(part, grad_logits, noise, step.lr_fraction * lr)
        return self._soft.mul_(gradient).sum(-1)

    def accumulate(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        for part, grad_logits, _ in self._backward(gradient, scales, step):
            self._sums[:, part] += grad_logits
        return self._soft.mul_(gradient).sum(-1)

    def _backward(
        self, gradient: Tensor, scales: Tensor, step: Step
    ) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield each chunk of the last draw, with its logits' gradient and its noise."""
        gains = scales * (step.kappa / step.tau)
        grad_codes = (gradient * gains.unsqueeze(1)).view(-1, self.vector)
        for part, probabilities, noise in self._draws:
            # Back through the blend, and then through the softmax.
            choices = self._choices[..., part].float()
            grad_probabilities = choices.mul_(grad_codes[part].T.contiguous()).sum(1)
            mean = (grad_probabilities * probabilities).sum(0)
            yield part, grad_probabilities.sub_(mean).mul_(probabilities), noise
