"""The inverse Hessian, which says how later columns can make up for a rounding error.

`H` is the mean of `xᵀx` over a linear's inputs, and `U` the upper Cholesky factor of `H⁻¹`. An
error `e` in column `i` is best made up for by taking `e·U[i, j] / U[i, i]` from each later column
`j`. What is left of it adds `(e / U[i, i])²` to the squared error of the output.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from gsqflow.device import drift_type
from gsqflow.formats.base import CodeFormat, GgufFormat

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


class KeptTogether(NamedTuple):
    """How many adjacent columns stay together when the columns are sorted by importance."""

    vector: int = 1  # these keep their order too
    sub_block: int = 1

    @classmethod
    def of(cls, weight_format: CodeFormat) -> Self:
        if isinstance(weight_format, GgufFormat):
            return cls(weight_format.grid.vector, weight_format.SCALING.sub_block)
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
) -> InverseHessian:
    """Invert `hessian`, raising the damping until that works.

    `by_importance` is GPTQ's "act order": the columns with the largest inputs come first.
    """
    order = torch.arange(len(hessian), device=hessian.device)
    if by_importance:
        order = _largest_first(hessian.diagonal(), together)
    # With its rows and columns reversed, `H` has a lower Cholesky factor that is `U⁻¹` reversed.
    # So `H⁻¹` itself is never formed, and float32 is exact enough.
    backward = order.flip(0)
    for step in DAMPING_STEPS:
        # One name for each form in turn, since a 70B model's takes 3 GB.
        matrix = hessian.index_select(0, backward).float()
        matrix = matrix.gather(1, backward.expand_as(matrix))
        matrix.diagonal().add_(step * damping * matrix.diagonal().mean())
        matrix, failed = torch.linalg.cholesky_ex(matrix.T)
        if not failed:
            _invert_triangle(matrix)
            if matrix.sum().isfinite():
                matrix = matrix.flip(0, 1)
                diagonal = matrix.diagonal().clone()
                return InverseHessian(
                    order, diagonal, matrix.div_(diagonal[:, None]), step * damping
                )
        del matrix
    return InverseHessian.identity(len(hessian), hessian.device)


def _invert_triangle(lower: Tensor) -> None:
    """Invert a lower triangular matrix in place."""
    solve, half = torch.linalg.solve_triangular, len(lower) // 2
    if len(lower) <= SMALL_TRIANGLE:
        lower.copy_(solve(lower, torch.eye(len(lower), device=lower.device), upper=False))
        return
    first, corner, second = lower[:half, :half], lower[half:, :half], lower[half:, half:]
    corner.copy_(solve(second, solve(first, corner, upper=False, left=False), upper=False).neg_())
    _invert_triangle(first)
    _invert_triangle(second)


def _largest_first(diagonal: Tensor, together: KeptTogether) -> Tensor:
    """Sort the sub-blocks, and then the vectors within each."""
    shape = -1, together.sub_block // together.vector, together.vector
    order = torch.arange(len(diagonal), device=diagonal.device).view(shape)
    vectors = diagonal.reshape(shape).mean(2)
    order = order.take_along_dim(vectors.argsort(dim=1, descending=True, stable=True)[..., None], 1)
    return order[vectors.mean(1).argsort(descending=True, stable=True)].flatten()


def correct_drift(
    weight: Tensor,
    drift: Tensor,
    inverse: InverseHessian,
    fraction: float,
    lag: Tensor | None = None,
) -> Tensor:
    """Move `weight` toward the one that maps quantized inputs to the original outputs.

    With `lag`, those outputs also make up for what the residual stream lacks.
    """
    if inverse.damping is None or not fraction:
        return weight
    # A drift that was taken in bfloat16 has no digits that float32 would save.
    dtype, positions = drift_type(weight.device), inverse.order.argsort()
    # The transpose of `U`, with its rows in the matrix's own order.
    factor = inverse.error_feedback().index_select(0, positions).mul_(inverse.diagonal).to(dtype)
    pull = [weight.to(dtype), drift.to(dtype)]
    if lag is not None:
        pull = [torch.mm(*pull).add_(lag)]
    step = torch.linalg.multi_dot([*pull, factor, factor.T])  # in the order that takes least work
    return weight.add(step, alpha=fraction)
