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
ROWS_AT_ONCE = 2048  # of a float64 matrix, of which a whole copy may take gigabytes


@dataclass(frozen=True)
class InverseHessian:
    order: Tensor  # in which the columns are rounded
    cholesky: Tensor  # `U`, in float64 and in that order
    damping: float | None  # None: no Hessian is used, and GPTQ rounds to nearest

    @classmethod
    def identity(cls, width: int, device: torch.device) -> Self:
        """Return the inverse under which GPTQ rounds to nearest."""
        cholesky = torch.eye(width, dtype=torch.float64, device=device)
        return cls(torch.arange(width, device=device), cholesky, None)

    def importance(self) -> Tensor:
        """Return what a squared error costs in each column, in the matrix's order of columns."""
        diagonal = self.cholesky.diagonal()
        return (diagonal.min() / diagonal).square().float()[self.order.argsort()]

    def error_feedback(self) -> Tensor:
        """Return, at `[j, i]` in `order`, the fraction of column i's error to take from j."""
        diagonal = self.cholesky.diagonal()
        feedback = torch.empty_like(self.cholesky, dtype=torch.float32)
        for start in range(0, len(feedback), ROWS_AT_ONCE):
            rows = slice(start, start + ROWS_AT_ONCE)
            feedback[rows] = self.cholesky[rows] / diagonal[rows].unsqueeze(1)
        return feedback.T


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
    for step in DAMPING_STEPS:
        # One name for each form in turn, since a 70B model's takes 7 GB.
        matrix = hessian[order][:, order].double()
        matrix.diagonal().add_(step * damping * matrix.diagonal().mean())
        matrix, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            matrix = torch.cholesky_inverse(matrix)
            matrix, failed = torch.linalg.cholesky_ex(matrix, upper=True)
        if not failed and matrix.sum().isfinite():
            return InverseHessian(order, matrix, step * damping)
        del matrix
    return InverseHessian.identity(len(hessian), hessian.device)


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
    pull = weight @ drift if lag is None else weight @ drift + lag
    # A drift that was taken in bfloat16 has no digits that float64 would save.
    exact = drift_type(weight.device) == torch.float32
    cholesky = inverse.cholesky if exact else inverse.cholesky.float()
    step = pull[:, inverse.order].to(cholesky.dtype) @ cholesky.T @ cholesky
    return weight + fraction * step.float()[:, inverse.order.argsort()]
