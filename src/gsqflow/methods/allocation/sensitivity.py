"""How much errors in a matrix raise the whole model's KL.

To second order the KL is half the mean of `(g E x)²` over tokens. Here `E` is the matrix's error,
`x` its input, and `g` a random gradient by its output whose covariance is the Fisher information.

GPTQ makes about the errors of plain rounding, and passes each on to later columns. So a column's
error has a price, and no format needs to be solved.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.methods.allocation.rounding import Sample
from gsqflow.methods.gptq.inverse_hessian import KeptTogether, shrunk
from gsqflow.methods.gptq.solver import Solver
from gsqflow.portions import column_bands

SAMPLED_ROWS = 48
SUB_BLOCK = 32


@dataclass(frozen=True)
class Feedback:
    """What GPTQ makes of one input's Hessian."""

    importance: Tensor  # of each column
    by_band: list[Tensor]  # at `[j, i]`, how an error in column i comes out in column j


class BandHessians:
    """The Hessian of each band of one input."""

    def __init__(self, width: int, tokens: int, device: torch.device, weighted: bool) -> None:
        self._bands = column_bands(width, tokens)
        self._sums = [InputStatistics(size, device, weighted) for size in self._bands]

    def add(self, inputs: Tensor, shares: Tensor | None = None) -> None:
        """Add `[sequences, tokens, width]`."""
        for sums, band in zip(self._sums, inputs.split(self._bands, -1), strict=True):
            sums.add(band, None, shares)

    def feedback(self, name: str, solver: Solver) -> Feedback:
        together = KeptTogether(sub_block=math.gcd(SUB_BLOCK, *self._bands))
        importances, by_band = [], []
        for sums in self._sums:
            inverse = solver.invert(name, sums.hessian, together)
            places = inverse.order.argsort()
            importances.append(inverse.importance())
            by_band.append(inverse.error_feedback().T[places].T[places])
        return Feedback(torch.cat(importances), by_band)


class Sensitivity:
    """One matrix's squared gradients by row, and its inputs' second moments weighted by those."""

    def __init__(self, shape: Sequence[int], tokens: int, device: torch.device) -> None:
        """`tokens` is how many will be added."""
        rows, width = shape
        self._rows, self._bands = torch.zeros(rows, device=device), column_bands(width, tokens)
        self._moments = [torch.zeros(size, size, device=device) for size in self._bands]

    def add(self, inputs: Tensor, gradient: Tensor, rows: slice | Tensor = slice(None)) -> None:
        """Add tokens, given the gradient by the outputs of these `rows`."""
        squares = gradient.flatten(0, -2).to(torch.float32, copy=True).square_()
        self._rows[rows] += squares.sum(0)
        lengths = squares.sum(1, keepdim=True).sqrt().to(gradient.dtype)
        self._add_moments(inputs.flatten(0, -2).to(gradient.dtype) * lengths)

    def add_lookups(self, tokens: Tensor, gradient: Tensor) -> None:
        """Add tokens to an embedding, whose rows are themselves the outputs."""
        self._rows.index_add_(0, tokens, gradient.square().sum(1))
        self._add_moments(gradient)

    def sample(
        self,
        read_rows: Callable[[list[int]], Tensor],
        feedback: Feedback | None,
        shrinkage: float,
    ) -> Sample:
        """Return rows that stand for all, and their prices. Without `feedback` they are rounded."""
        rows = read_rows(self._sampled_rows()).float()
        if feedback is None:
            prices = torch.cat([moments.diagonal() for moments in self._moments])
            return Sample(rows, torch.ones_like(prices), prices / 2)
        by_band = [
            (shrunk(moments, shrinkage) @ passed_on).mul_(passed_on).sum(0)
            for moments, passed_on in zip(self._moments, feedback.by_band, strict=True)
        ]
        return Sample(rows, feedback.importance, torch.cat(by_band) / 2)

    def _add_moments(self, weighted: Tensor) -> None:
        for moments, band in zip(self._moments, weighted.split(self._bands, 1), strict=True):
            moments += band.T @ band

    def _sampled_rows(self) -> list[int]:
        """Take rows at even steps through their summed importance, so that all count alike."""
        totals = self._rows.cpu().double().cumsum(0)
        marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * totals[-1]
        return torch.searchsorted(totals, marks).clamp_max(len(totals) - 1).tolist()
