"""How much errors in a matrix raise the whole model's KL, and so what each format would cost.

To second order the KL is half the mean of `(g E x)²` over tokens. Here `E` is the matrix's error,
`x` its input, and `g` a random gradient by its output whose covariance is the Fisher information.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from gsqflow.formats.base import CodeFormat, GgufFormat
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.scaling import divisors
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, shrunk
from gsqflow.methods.gptq.solver import Solver

NEARLY_ZERO = 1e-20
SAMPLED_ROWS = 48
CODEBOOK_ROWS = slice(2, None, 4)  # of those, since codebooks are slow to search


class Sensitivity:
    """One matrix's squared gradients by row, and its inputs' second moments weighted by those."""

    def __init__(self, shape: Sequence[int], device: torch.device) -> None:
        rows, width = shape
        self.rows = torch.zeros(rows, device=device)
        self.moments = torch.zeros(width, width, device=device)

    def add(self, inputs: Tensor, gradient: Tensor, rows: slice = slice(None)) -> None:
        """Add tokens, given the gradient by the outputs of these `rows`."""
        squares = gradient.detach().flatten(0, -2).float().square()
        self.rows[rows] += squares.sum(0)
        weighted = inputs.detach().flatten(0, -2) * squares.sum(1, keepdim=True).sqrt()
        weighted = weighted.to(gradient.dtype)
        self.moments += weighted.T @ weighted

    def add_lookups(self, tokens: Tensor, gradient: Tensor) -> None:
        """Add tokens to an embedding, whose rows are themselves the outputs."""
        gradient = gradient.flatten(0, -2)
        self.rows.index_add_(0, tokens.flatten(), gradient.square().sum(1))
        self.moments += gradient.T @ gradient

    def costs(
        self,
        read_rows: Callable[[list[int]], Tensor],
        inverse: InverseHessian,
        formats: Mapping[str, CodeFormat],
        solver: Solver,
    ) -> dict[str, float]:
        """Return the KL that each format adds, summed over the tokens, under GPTQ with `inverse`.

        GPTQ makes about the errors of plain rounding, and passes each on to later columns. So a
        column's error has a price, and no format needs to be solved.
        """
        feedback, order = inverse.error_feedback(), inverse.order
        moments = shrunk(self.moments[order][:, order], solver.settings.shrinkage)
        prices = (moments @ feedback).mul_(feedback).sum(0)[order.argsort()]
        rows, importance = read_rows(self._sampled_rows()), inverse.importance()

        def by_row(code_format: CodeFormat, which: slice) -> Tensor:
            errors = rounding_errors(rows[which], importance, code_format, solver)
            return errors.square() @ prices / 2

        scalar = {
            name: by_row(code_format, slice(None))
            for name, code_format in formats.items()
            if code_format.grid.vector == 1
        }
        costs = {name: row_costs.mean() for name, row_costs in scalar.items()}
        for name in formats.keys() - scalar.keys():
            # Rows differ greatly, so the first scalar format tells how the few stand for all.
            first = next(iter(scalar.values()))
            factor = first.mean() / first[CODEBOOK_ROWS].sum().clamp_min(NEARLY_ZERO)
            costs[name] = factor * by_row(formats[name], CODEBOOK_ROWS).sum()
        return {name: float(costs[name]) for name in formats}

    def _sampled_rows(self) -> list[int]:
        """Take rows at even steps through their summed importance, so that all count alike."""
        totals = self.rows.cpu().double().cumsum(0)
        marks = (torch.arange(SAMPLED_ROWS) + 0.5) / SAMPLED_ROWS * totals[-1]
        return torch.searchsorted(totals, marks).clamp_max(len(totals) - 1).tolist()


def rounding_errors(
    weight: Tensor, importance: Tensor, weight_format: CodeFormat, solver: Solver
) -> Tensor:
    """Return the error of each weight, if all are scaled and rounded at once."""
    if not isinstance(weight_format, GgufFormat):
        scales = solver.search_scales(weight, importance, weight_format)
        scaled = QuantizedWeight(torch.zeros_like(weight, dtype=torch.int8), scales)
        return weight - weight_format.round_under(weight, scaled).dequantize()
    grid, scaling = weight_format.grid, weight_format.SCALING
    d_and_dmin = weight_format.block_scales(weight, importance)
    values = weight.T.reshape(-1, scaling.sub_block, len(weight))
    fitted = scaling.fit(grid, values, importance.view(len(values), -1), d_and_dmin, solver.fused)
    values = values if fitted.offsets is None else values - fitted.offsets
    steps = divisors(fitted.fine_scales)
    if isinstance(grid, Codebook):
        metric = importance.view(-1, grid.vector).sqrt().diag_embed()
        vectors = (values / steps).reshape(len(metric), grid.vector, -1)
        codes = grid.ranked(vectors, metric, 1, solver.fused)[0].view(values.shape)
    else:
        codes = grid.nearest(values / steps)
    return (values - codes * steps).flatten(0, 1).T
