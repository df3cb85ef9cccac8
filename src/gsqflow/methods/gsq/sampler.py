"""Trainable codes: the Gumbel-Softmax relaxation of reference.py, with a hand-written gradient.

With probabilities `p = softmax((kappa * logits + noise) / tau)`, the soft code is `sum(p * c)` over
the candidates `c`. Its derivative by a candidate's logit is `kappa / tau * p * (c - soft code)`.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Spaced
from gsqflow.methods.gsq.logits import Logits
from gsqflow.methods.gsq.step import Step
from gsqflow.training.lion import lion_step, round_stochastically

WEIGHT_DECAY = 1.0
CPU_PIECE = 1 << 15  # weights; with a plane for each candidate, more would outgrow a core's cache


@dataclass(frozen=True)
class Place:
    """Where some whole groups of weights lie, which decides their noise."""

    group_size: int
    whole: int  # weights in their matrix
    start: int = 0  # within the matrix
    first: int = 0  # the number of the matrix's first weight within the block


def gumbel_softmax(logits: Tensor, noise: Tensor, kappa: float, tau: float) -> Tensor:
    """Return the candidates' probabilities, as `[candidates, n]`."""
    return torch.add(noise, logits, alpha=kappa).div_(tau).softmax(0)


def relax(
    logits: Tensor,
    candidates: Tensor,
    noise: Tensor,
    kappa: float,
    tau: float,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the soft codes `[n]`, and the derivative `[candidates, n]` of each by its logits."""
    probabilities = gumbel_softmax(logits, noise, kappa, tau)
    soft = candidates @ probabilities
    distances = torch.sub(candidates.unsqueeze(1), soft, out=out)
    return soft, distances.mul_(probabilities).mul_(kappa / tau)


class GumbelCodes(ABC):
    """The logits of some groups of one matrix's codes, with their optimizer state."""

    def __init__(self, initial: Logits, place: Place, state: torch.dtype = torch.float32) -> None:
        self._place, self._candidates = place, initial.candidates
        self.vector = initial.candidates.vector
        self.logits = initial.values.to(state)
        self.momentum = torch.zeros_like(self.logits)

    @cached_property
    def _sums(self) -> Tensor:
        """The logits' gradients, added up over the draws of a step that has several."""
        return torch.zeros_like(self.logits, dtype=torch.float32)

    @abstractmethod
    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        """Draw soft weights of `[groups, size]`, given a float32 scale for each group."""

    @abstractmethod
    def update(self, gradient: Tensor, scales: Tensor, step: Step, lr: float) -> Tensor:
        """Train the logits, given the gradient by this step's draw. Return that by the scales."""

    @abstractmethod
    def accumulate(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        """Do as `update` for one of a step's several draws, but leave the logits to `apply`."""

    def apply(self, step: Step, lr: float) -> None:
        """Take one step on the accumulated gradients."""
        rounded = self.logits.dtype != torch.float32
        for part, noise in self._chunks(step, with_noise=rounded):
            self._lion_step(part, self._sums[:, part], noise, step.lr_fraction * lr)
        self._sums.zero_()

    def hard(self) -> Tensor:
        """Return the candidates with the largest logits."""
        codes = self._candidates.pick(self.logits.max(0).indices)
        return codes.to(torch.int8).view(-1, self._place.group_size)

    def _chunks(self, step: Step, with_noise: bool = True) -> Iterator[tuple[slice, Tensor]]:
        """Split the logits into cache-sized chunks, each with fresh noise or an empty tensor."""
        start, count = self._place.start // self.vector, self.logits.shape[1]
        planes = len(self._candidates) if with_noise else 0
        # All of the matrix's noise is drawn, so that a weight's doesn't depend on who holds it.
        for chunk in cache_sized(self._place.whole // self.vector, self.logits.device, self.vector):
            noise = step.noise.draw(torch.Size([planes, chunk.stop - chunk.start]))
            offset = chunk.start - start
            part = slice(max(0, offset), min(count, chunk.stop - start))
            if part.start < part.stop:
                yield part, noise[:, part.start - offset : part.stop - offset]

    def _lion_step(self, part: slice, gradient: Tensor, noise: Tensor | None, lr: float) -> None:
        """Update some logits. In bfloat16, their `noise` also drives the stochastic rounding."""
        logits, momentum = self.logits[:, part].float(), self.momentum[:, part].float()
        lion_step(logits, momentum, gradient, lr, WEIGHT_DECAY)
        if self.logits.dtype != torch.float32:  # then those were copies
            assert noise is not None
            self.logits[:, part] = round_stochastically(logits, noise[: len(logits)])
            self.momentum[:, part] = momentum


class PlainCodes(GumbelCodes):
    """Evenly spaced candidates in PyTorch, a chunk at a time, keeping each draw's derivatives."""

    @cached_property
    def _derivatives(self) -> Tensor:
        return torch.empty_like(self.logits, dtype=torch.float32)

    @cached_property
    def _soft(self) -> Tensor:
        return self._derivatives.new_empty(self.logits.shape[1]).view(-1, self._place.group_size)

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        assert isinstance(self._candidates, Spaced)
        soft, values = self._soft.view(-1), self._candidates.values(scales.device)
        origins = self._candidates.origins
        self._draws: list[tuple[slice, Tensor | None]] = []
        for part, noise in self._pieces(step):
            logits, derivatives = self.logits[:, part].float(), self._derivatives[:, part]
            soft[part] = relax(logits, values, noise, step.kappa, step.tau, derivatives)[0]
            if origins is not None:
                soft[part].add_(origins[part])
            self._draws.append((part, None if self.logits.dtype == torch.float32 else noise))
        weights = torch.empty_like(self._soft, dtype=dtype)
        for rows in cache_sized(len(weights), weights.device, self._place.group_size):
            weights[rows] = self._soft[rows] * scales[rows].unsqueeze(1)
        return weights

    def update(self, gradient: Tensor, scales: Tensor, step: Step, lr: float) -> Tensor:
        gradient = gradient.to(torch.float32, copy=True)
        grad_scale = self._soft.mul_(gradient).sum(-1)
        grad_code = gradient.mul_(scales.unsqueeze(1)).flatten()
        for part, noise in self._draws:
            grad_logits = self._derivatives[:, part].mul_(grad_code[part])
            self._lion_step(part, grad_logits, noise, step.lr_fraction * lr)
        return grad_scale

    def accumulate(self, gradient: Tensor, scales: Tensor, step: Step) -> Tensor:
        self._sums.addcmul_(self._derivatives, (gradient * scales.unsqueeze(1)).flatten())
        return self._soft.mul_(gradient).sum(-1)

    def _pieces(self, step: Step) -> Iterator[tuple[slice, Tensor]]:
        """Split the chunks further on a CPU, without changing their noise."""
        for part, noise in self._chunks(step):
            size = CPU_PIECE * torch.get_num_threads() if noise.is_cpu else part.stop - part.start
            for start, piece in zip(itertools.count(part.start, size), noise.split(size, dim=1)):
                yield slice(start, start + piece.shape[1]), piece
