"""GPTQ: rounding column by column, with each error made up for by the later columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from gsqflow.device import drift_type
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.grid import Grid, UniformGrid, Unrounded
from gsqflow.formats.scale_search import SEARCHES, ScaleSearch
from gsqflow.formats.weight import QuantizedWeight

DAMPING_STEPS = (1, 10, 100)
COLUMNS_PER_BLOCK = 128
ROWS_AT_ONCE = 2048  # of a float64 matrix, of which a whole copy may take gigabytes
NEARLY_ZERO = 1e-20  # stands for a scale of zero, which can't be divided by


class Runs(NamedTuple):
    """The adjacent columns that stay together when columns are put in order."""

    vector: int = 1  # these keep their own order too
    sub_block: int = 1


SINGLE_COLUMNS = Runs()


@dataclass(frozen=True)
class Curvature:
    """A damped Hessian, in the form that the solver needs."""

    order: Tensor  # in which the columns are rounded
    factor: Tensor  # float64 upper Cholesky factor of the inverse, in that order
    damping: float | None  # None: no damping helped, and the solver rounds to nearest


@dataclass(frozen=True)
class Solver:
    """How codes and scales are found."""

    search: ScaleSearch = SEARCHES["weighted"]
    # Otherwise columns go in their own order, and scales are searched as their groups come up.
    by_importance: bool = True
    fused: bool = False

    def uses_kernels(self, grid: Grid) -> bool:
        return self.fused and isinstance(grid, UniformGrid)

    def search_for(self, grid: Grid) -> ScaleSearch:
        if self.uses_kernels(grid):
            return replace(self.search, choose=_kernels().best_scales)
        return self.search

    def round_block(self, grid: Grid) -> Callable[..., Tensor]:
        return _kernels().round_block if self.uses_kernels(grid) else _round_block


@dataclass(frozen=True)
class GptqResult:
    weight: QuantizedWeight
    unrounded: Tensor  # each value over its scale, just before it was rounded
    metric: Tensor | None = None  # by which vectors were rounded

    def rows(self, index: slice) -> "GptqResult":
        return GptqResult(self.weight.rows(index), self.unrounded[index], self.metric)

    def unrounded_tensors(self, linear: str) -> dict[str, Tensor]:
        return Unrounded(self.unrounded, self.metric).tensors(linear)


def remedy(curvature: Curvature, damping: float) -> str | None:
    """Say what was done about a singular Hessian, if it was one."""
    if curvature.damping == damping:
        return None
    return f"damped by {curvature.damping:g}" if curvature.damping else "not used"


def flat_curvature(width: int, device: torch.device) -> Curvature:
    """Under this, GPTQ rounds to nearest."""
    identity = torch.eye(width, dtype=torch.float64, device=device)
    return Curvature(torch.arange(width, device=device), identity, None)


def shrunk(hessian: Tensor, share: float) -> Tensor:
    """Trust the correlations between inputs less, since other text has other ones."""
    if not share:
        return hessian
    return torch.diagonal_scatter((1 - share) * hessian, hessian.diagonal())


def factor_hessian(
    hessian: Tensor, damping: float, by_importance: bool = True, runs: Runs = SINGLE_COLUMNS
) -> Curvature:
    """Factor `hessian`, raising the damping until that works."""
    order = torch.arange(len(hessian), device=hessian.device)
    if by_importance:
        order = _by_importance(hessian.diagonal(), runs)
    for step in DAMPING_STEPS:
        # One name for each form in turn, since a 70B model's takes 7 GB.
        matrix = hessian[order][:, order].double()
        matrix.diagonal().add_(step * damping * matrix.diagonal().mean())
        matrix, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            matrix = torch.cholesky_inverse(matrix)
            matrix, failed = torch.linalg.cholesky_ex(matrix, upper=True)
        if not failed and matrix.sum().isfinite():
            return Curvature(order, matrix, step * damping)
        del matrix
    return flat_curvature(len(hessian), hessian.device)


def _by_importance(diagonal: Tensor, runs: Runs) -> Tensor:
    """Put the sub-blocks in order, and then the vectors within each."""
    shape = -1, runs.sub_block // runs.vector, runs.vector
    order = torch.arange(len(diagonal), device=diagonal.device).view(shape)
    vectors = diagonal.reshape(shape).mean(2)
    order = order.take_along_dim(vectors.argsort(dim=1, descending=True, stable=True)[..., None], 1)
    return order[vectors.mean(1).argsort(descending=True, stable=True)].flatten()


def correct_drift(
    weight: Tensor, drift: Tensor, curvature: Curvature, share: float, lag: Tensor | None = None
) -> Tensor:
    """Move `weight` toward the one that maps quantized inputs to the original outputs.

    With `lag`, those outputs also make up for what the residual stream lacks.
    """
    if curvature.damping is None or not share:
        return weight
    pull = weight @ drift if lag is None else weight @ drift + lag
    # A drift that was taken in bfloat16 has no digits that float64 would save.
    exact = drift_type(weight.device) == torch.float32
    factor = curvature.factor if exact else curvature.factor.float()
    step = pull[:, curvature.order].to(factor.dtype) @ factor.T @ factor
    return weight + share * step.float()[:, curvature.order.argsort()]


def gptq(
    weight: Tensor, curvature: Curvature, weight_format: CodeFormat, solver: Solver
) -> GptqResult:
    if weight_format.has_plain_scales:
        return gptq_together([weight], [curvature], weight_format, solver)[0]
    grid = weight_format.grid
    given = weight_format.search_scales(weight, importance_of(curvature), solver.search_for(grid))
    return gptq_under(weight, curvature, given, grid, solver)


def gptq_under(
    weight: Tensor, curvature: Curvature, given: QuantizedWeight, grid: Grid, solver: Solver
) -> GptqResult:
    """Find new codes for the scales of `given`."""
    scales, order = given.fine_scales, curvature.order
    offsets = replace(given, codes=torch.zeros_like(given.codes)).dequantize()
    scales = torch.where(scales == 0, NEARLY_ZERO, scales)
    column_scales = scales.T[order // (weight.shape[1] // scales.shape[1])].unsqueeze(0)
    columns = (weight - offsets).T[order].contiguous().unsqueeze(0)
    spread = spread_of(curvature).unsqueeze(0)
    (values,) = _round_columns(columns, column_scales, spread, grid, solver, lambda _: None)
    unrounded = grid.confine(values[order.argsort()].T.contiguous())
    return GptqResult(replace(given, codes=grid.nearest(unrounded).to(torch.int8)), unrounded)


def importance_of(curvature: Curvature) -> Tensor:
    """Return how much each column's error costs, in the columns' own order."""
    diagonal = curvature.factor.diagonal()
    return (diagonal.min() / diagonal).square().float()[curvature.order.argsort()]


def spread_of(curvature: Curvature) -> Tensor:
    """Return, at `[j, i]`, the share of column i's error that column j makes up for."""
    factor = curvature.factor
    spread, diagonal = torch.empty_like(factor, dtype=torch.float32), factor.diagonal()
    for start in range(0, len(factor), ROWS_AT_ONCE):
        rows = slice(start, start + ROWS_AT_ONCE)
        spread[rows] = factor[rows] / diagonal[rows].unsqueeze(1)
    return spread.T


def gptq_together(
    weights: Sequence[Tensor],
    curvatures: Sequence[Curvature],
    weight_format: CodeFormat,
    solver: Solver,
) -> list[GptqResult]:
    """Solve matrices of one shape, such as experts, in a single loop over their columns."""
    assert weight_format.has_plain_scales
    size, grid = weight_format.group_size, weight_format.grid
    orders = [curvature.order for curvature in curvatures]
    importances = list(map(importance_of, curvatures))
    # Transposed, so that the column at hand is contiguous.
    columns = stacked([w.T[order].contiguous() for w, order in zip(weights, orders, strict=True)])
    spread = stacked(list(map(spread_of, curvatures)))
    column_scales = torch.empty_like(columns)

    def set_scales(block: range) -> None:
        """Search the scales of the groups that begin in the block, or all at the first block."""
        at_once = solver.by_importance or COLUMNS_PER_BLOCK % size
        if at_once and block.start:
            return
        part = slice(None) if at_once else slice(block.start, block.stop)
        for n, order in enumerate(orders):
            values = weights[n] if at_once else columns[n, part].T
            found = weight_format.search_scales(
                values, importances[n][part], solver.search_for(grid)
            )
            column_scales[n, part] = found.scales.float().T[order[: values.shape[1]] // size]

    solved = _round_columns(columns, column_scales, spread, grid, solver, set_scales)
    results = []
    for values, scales, order in zip(solved, column_scales, orders, strict=True):
        places = order.argsort()
        unrounded = values[places].T.contiguous()
        stored = scales[places[::size]].T.to(weight_format.dtype).contiguous()
        quantized = QuantizedWeight(grid.nearest(unrounded).to(torch.int8), stored)
        results.append(GptqResult(quantized, grid.confine(unrounded)))
    return results


def with_random_codes(solved: GptqResult, grid: Grid, seed: int) -> GptqResult:
    """Keep the scales, and draw every code with the same probability."""
    codes = solved.weight.codes
    unrounded = grid.draw(codes.shape, torch.Generator().manual_seed(seed)).to(codes.device)
    weight = replace(solved.weight, codes=grid.nearest(unrounded).to(torch.int8))
    return GptqResult(weight, unrounded)


def stacked(tensors: list[Tensor]) -> Tensor:
    """Stack, without a copy of a lone matrix, which may be very large."""
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _round_columns(
    columns: Tensor,
    scales: Tensor,
    spread: Tensor,
    grid: Grid,
    solver: Solver,
    set_scales: Callable[[range], None],
) -> Tensor:
    """Return `[matrices, columns, rows]` values over their scales, each before its rounding."""
    unrounded, count = torch.empty_like(columns), columns.shape[1]
    round_block = solver.round_block(grid)
    for start in range(0, count, COLUMNS_PER_BLOCK):
        block = range(start, stop := min(start + COLUMNS_PER_BLOCK, count))
        set_scales(block)
        errors = round_block(unrounded, columns, scales, spread, block, grid)
        columns[:, stop:].baddbmm_(spread[:, stop:, start:stop], errors, alpha=-1)
    return unrounded


def _round_block(
    unrounded: Tensor, columns: Tensor, scales: Tensor, spread: Tensor, block: range, grid: Grid
) -> Tensor:
    errors = torch.empty_like(columns[:, block.start : block.stop])
    for done, index in enumerate(block):
        column = columns[:, index] - _times(spread[:, index, block.start : index], errors[:, :done])
        unrounded[:, index] = column / scales[:, index]
        errors[:, done] = column - grid.nearest(unrounded[:, index]) * scales[:, index]
    return errors


def _kernels() -> ModuleType:
    from gsqflow.methods.gptq import kernels  # late, since Triton may be absent

    return kernels


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    if len(vectors) == 1:  # a matrix-vector product is quicker than a batch of one
        return vectors[0] @ matrices[0]
    return (vectors.unsqueeze(1) @ matrices).squeeze(1)
