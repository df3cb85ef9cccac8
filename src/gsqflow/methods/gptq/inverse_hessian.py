"""The inverse Hessian, which says how later columns can make up for a rounding error.

`H` is the mean of `xᵀx` over a linear's inputs, and `U` the upper Cholesky factor of `H⁻¹`. An
error `e` in column `i` is best made up for by taking `e·U[i, j] / U[i, i]` from each later column
`j`. What is left of it adds `(e / U[i, i])²` to the squared error of the output.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gsqflow.device import drift_type
from gsqflow.formats.base import CodeFormat, FittedFormat
from gsqflow.formats.chunks import cache_sized

DAMPING_STEPS = (1, 10, 100)
SMALL_TRIANGLE = 256  # larger ones are split, so that their zeros take no work


@dataclass(frozen=True)
class InverseHessian:
    order: Tensor  # in which the columns are rounded
    diagonal: Tensor  # of `U`, in that order
    fractions: Tensor  # `U`, with each row divided by its entry of the diagonal
    damping: float | None  # None: no Hessian is used, and GPTQ rounds to nearest

    @classmethod
    def identity(cls, width: int, device: torch.device) -> Self:
        """Return the inverse under which GPTQ rounds to nearest."""
        identity = torch.eye(width, device=device)
        return cls(torch.arange(width, device=device), identity.diagonal(), identity, None)

    def importance(self) -> Tensor:
        """Return what a squared error costs in each column, in the matrix's order of columns."""
        return (self.diagonal.min() / self.diagonal).square()[self.order.argsort()]

    def error_feedback(self) -> Tensor:
        """Return, at `[j, i]` in `order`, the fraction of column i's error to take from j."""
        return self.fractions.T

    def times(self, rows: Tensor) -> Tensor:
        """Return `rows @ H⁻¹` in their type."""
        factor = self.fractions.to(rows.dtype)
        scaled = (rows.index_select(1, self.order) @ factor.T).mul_(self.diagonal.square())
        return (scaled @ factor).index_select(1, self.order.argsort())


class KeptTogether(NamedTuple):
    """How many adjacent columns stay together when the columns are sorted by importance."""

    vector: int = 1  # these keep their order too
    sub_block: int = 1

    @classmethod
    def of(cls, weight_format: CodeFormat) -> Self:
        if isinstance(weight_format, FittedFormat):
            return cls(weight_format.grid.vector, weight_format.scaling.sub_block)
        return cls()


SINGLE_COLUMNS = KeptTogether()


def shrunk(hessian: Tensor, shrinkage: float) -> Tensor:
    """Trust the correlations between inputs less, since other text has other ones."""
    if not shrinkage:
        return hessian
    return torch.diagonal_scatter((1 - shrinkage) * hessian, hessian.diagonal())


def invert_hessian(
    hessian: Tensor,
    damping: float,
    by_importance: bool = True,
    together: KeptTogether = SINGLE_COLUMNS,
    shrinkage: float = 0.0,
) -> InverseHessian:
    """Invert `hessian` once it is `shrunk`, raising the damping until that works.

    `by_importance` is GPTQ's "act order": the columns with the largest inputs come first.
    """
    order = torch.arange(len(hessian), device=hessian.device)
    if by_importance:
        order = _largest_first(hessian.diagonal(), together)
    # With its rows and columns reversed, `H` has a lower Cholesky factor that is `U⁻¹` reversed.
    # So `H⁻¹` itself is never formed, and float32 is exact enough.
    backward = order.flip(0)
    # All is done within one further matrix, since a 70B model's takes 3 GB.
    memory = torch.empty_like(hessian, dtype=torch.float32, memory_format=torch.contiguous_format)
    matrix, failed = memory.T, order.new_empty((), dtype=torch.int32)
    for step in DAMPING_STEPS:
        for part in cache_sized(len(hessian), hessian.device, len(hessian)):
            rows = hessian.index_select(0, backward[part])
            memory[part] = rows.gather(1, backward.expand_as(rows)).mul_(1 - shrinkage)
        diagonal = hessian.diagonal()[backward]
        matrix.diagonal().copy_(diagonal + step * damping * diagonal.mean())
        torch.linalg.cholesky_ex(matrix, out=(matrix, failed))
        if not failed:
            _invert_triangle(matrix)
            if matrix.sum().isfinite():
                _reverse(memory.view(-1))
                diagonal = matrix.diagonal().clone()
                return InverseHessian(
                    order, diagonal, matrix.div_(diagonal[:, None]), step * damping
                )
    del matrix, memory
    return InverseHessian.identity(len(hessian), hessian.device)


def _reverse(values: Tensor) -> None:
    for part in cache_sized(len(values) // 2, values.device):
        first, last = values[part], values[len(values) - part.stop : len(values) - part.start]
        flipped = first.flip(0)
        first.copy_(last.flip(0))
        last.copy_(flipped)


def _invert_triangle(lower: Tensor) -> None:
    """Invert a lower triangular matrix in place."""
    solve, half = torch.linalg.solve_triangular, len(lower) // 2
    if len(lower) <= SMALL_TRIANGLE:
        lower.copy_(solve(lower, torch.eye(len(lower), device=lower.device), upper=False))
        return
    first, corner, second = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    corner.copy_(solve(first, corner, upper=False, left=False))
    corner.copy_(solve(second, corner, upper=False).neg_())
    _invert_triangle(first)
    _invert_triangle(second)


def _largest_first(diagonal: Tensor, together: KeptTogether) -> Tensor:
    """Sort the sub-blocks, and then the vectors within each."""
    shape = -1, together.sub_block // together.vector, together.vector
    order = torch.arange(len(diagonal), device=diagonal.device).view(shape)
    vectors = diagonal.reshape(shape).mean(2)
    order = order.take_along_dim(vectors.argsort(dim=1, descending=True, stable=True)[..., None], 1)
    return order[vectors.mean(1).argsort(descending=True, stable=True)].flatten()


def pull_of(weight: Tensor, drift: Tensor, lag: Tensor | None = None) -> list[Tensor]:
    """Return the factors of `W·D + R`: both if the weight is the larger, and else their product.

    With `lag`, the outputs also make up for what the residual stream lacks.
    """
    # A drift that was taken in bfloat16 has no digits that float32 would save.
    dtype = drift_type(weight.device)
    factors = [weight.to(dtype), drift.to(dtype)]
    if lag is None and len(weight) > len(drift):
        return factors
    return [torch.mm(*factors) if lag is None else torch.mm(*factors).add_(lag)]


def correct_drift(
    weight: Tensor, pull: Sequence[Tensor], inverse: InverseHessian, fraction: float
) -> Tensor:
    """Move `weight` toward the one that maps quantized inputs to the original outputs."""
    if inverse.damping is None or not fraction:
        return weight
    *first, last = pull
    step = inverse.times(last)
    return weight.add(first[0] @ step if first else step, alpha=fraction)
