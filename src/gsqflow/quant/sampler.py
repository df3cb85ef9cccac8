"""Trainable codes: the Gumbel-Softmax relaxation and its hand-written gradient."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gsqflow.quant.chunks import cache_sized
from gsqflow.quant.grid import Grid
from gsqflow.quant.lion import BETAS, lion_step, round_stochastically
from gsqflow.quant.step import Step

if TYPE_CHECKING:
    from gsqflow.kernels.gumbel import Relaxation

PRIOR_STRENGTH = 0.03
WEIGHT_DECAY = 1.0


def relax(
    logits: Tensor, candidates: Tensor, noise: Tensor, kappa: float, tau: float
) -> tuple[Tensor, Tensor]:
    """Return the soft codes `[n]` and their derivatives by the logits `[candidates, n]`."""
    probabilities = torch.add(noise, logits, alpha=kappa).div_(tau).softmax(0)
    soft = candidates @ probabilities
    return soft, (candidates.unsqueeze(1) - soft).mul_(probabilities).mul_(kappa / tau)


class GumbelCodes(ABC):
    """The logits of some groups of one matrix's codes, with their optimizer state."""

    def __init__(
        self,
        codes: Tensor,
        unrounded: Tensor,
        grid: Grid,
        groups: range | None = None,
        state: torch.dtype = torch.float32,
        first: int = 0,
    ) -> None:
        """Take `groups` of `[groups, size]` codes. `first` numbers them within the whole block."""
        own = range(len(codes)) if groups is None else groups
        self._size, self._whole_count = codes.shape[1], codes.numel()
        self._start, self._first = own.start * self._size, first
        codes, unrounded = (each[own.start : own.stop].flatten() for each in (codes, unrounded))
        # A small grid is trained whole, a larger one as shifts from the starting code.
        self._shifted = grid.high - grid.low >= 4
        self._candidates = range(-1, 2) if self._shifted else range(grid.low, grid.high + 1)
        self._shifts = torch.tensor(self._candidates, dtype=torch.float32, device=codes.device)
        self._origin = codes if self._shifted else torch.zeros_like(codes)

        candidates = self._origin + self._shifts.unsqueeze(1)
        valid = (candidates >= grid.low) & (candidates <= grid.high)
        logits = candidates.sub_(unrounded).square_().mul_(-PRIOR_STRENGTH)
        logits -= (logits * valid).sum(0) / valid.sum(0)
        # Minus infinity has probability zero, so no gradient, and no step moves it.
        self.logits = logits.masked_fill_(~valid, -torch.inf).to(state)
        self.momentum = torch.zeros_like(self.logits)

    @abstractmethod
    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        """Draw soft weights of `[groups, size]`, given a float32 scale for each group."""

    @abstractmethod
    def update(self, gradient: Tensor, scales: Tensor, step: Step, rate: float) -> Tensor:
        """Train the logits, given the gradient by this step's draw. Return that by the scales."""

    def hard(self) -> Tensor:
        best = self.logits.max(0).indices
        return (self._origin + self._shifts[best]).to(torch.int8).view(-1, self._size)


class PlainCodes(GumbelCodes):
    """In PyTorch, a cache-sized chunk at a time. It keeps each draw's derivatives."""

    _derivatives: Tensor | None = None

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        if self._derivatives is None:
            self._derivatives = torch.empty_like(self.logits, dtype=torch.float32)
        soft = self._origin.float()
        self._draws: list[tuple[slice, Tensor | None]] = []
        # All of the matrix's noise is drawn, so that a weight's doesn't depend on who holds it.
        for chunk in cache_sized(self._whole_count, soft.device):
            noise = step.noise.draw(torch.Size([len(self._shifts), chunk.stop - chunk.start]))
            offset = chunk.start - self._start
            own = slice(max(0, offset), min(len(soft), chunk.stop - self._start))
            if own.start < own.stop:
                noise = noise[:, own.start - offset : own.stop - offset]
                shift, self._derivatives[:, own] = relax(
                    self.logits[:, own].float(), self._shifts, noise, step.kappa, step.tau
                )
                soft[own] += shift
                self._draws.append((own, None if self.logits.dtype == torch.float32 else noise))
        self._soft = soft.view(-1, self._size)
        return (self._soft * scales.unsqueeze(1)).to(dtype)

    def update(self, gradient: Tensor, scales: Tensor, step: Step, rate: float) -> Tensor:
        assert self._derivatives is not None
        by_code = (gradient * scales.unsqueeze(1)).flatten()
        for own, noise in self._draws:
            logits, momentum = self.logits[:, own].float(), self.momentum[:, own].float()
            by_logit = self._derivatives[:, own] * by_code[own]
            lion_step(logits, momentum, by_logit, step.rate_share * rate, WEIGHT_DECAY)
            if noise is not None:  # the state is bfloat16, and those were copies
                self.logits[:, own], self.momentum[:, own] = (
                    round_stochastically(logits, noise),
                    momentum,
                )
        return self._soft.mul_(gradient).sum(-1)


class FusedCodes(GumbelCodes):
    """In two Triton kernels, which keep nothing between them."""

    @cached_property
    def _kernels(self) -> "Relaxation":
        from gsqflow.kernels.gumbel import Relaxation  # late, since Triton may be absent

        origins = self._origin if self._shifted else None
        return Relaxation(
            self.logits, origins, self._candidates, self._size, self._first + self._start
        )

    def sample(self, scales: Tensor, step: Step, dtype: torch.dtype) -> Tensor:
        return self._kernels.sample(scales, step.values, step.seed, dtype)

    def update(self, gradient: Tensor, scales: Tensor, step: Step, rate: float) -> Tensor:
        lion = (*BETAS, WEIGHT_DECAY)
        return self._kernels.update(
            gradient, self.momentum, scales, step.values, step.seed, rate, lion
        )
