"""GPTQ: rounding column by column, with each error made up for by the later columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gsqflow.formats.grid import Grid, QuantizedWeight
from gsqflow.formats.scale_search import SEARCHES, ScaleSearch, Scheme, gptq_kernels, search_scales

DAMPING_STEPS = (1, 10, 100)
COLUMNS_PER_BLOCK = 128
NEARLY_ZERO = 1e-20  # stands for a scale of zero, which can't be divided by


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


@dataclass(frozen=True)
class GptqResult:
    weight: QuantizedWeight
    unrounded: Tensor  # each value over its scale, just before it was rounded


def remedy(curvature: Curvature, damping: float) -> str | None:
    """Say what was done about a singular Hessian, if it was one."""
    if curvature.damping == damping:
        return None
    return f"damped by {curvature.damping:g}" if curvature.damping else "not used"


def flat_curvature(width: int, device: torch.device) -> Curvature:
    """Under this, GPTQ rounds to nearest."""
    identity = torch.eye(width, dtype=torch.float64, device=device)
    return Curvature(torch.arange(width, device=device), identity, None)


def factor_hessian(hessian: Tensor, damping: float, by_importance: bool = True) -> Curvature:
    """Factorize `hessian`, raising the damping until that works."""
    order = torch.arange(len(hessian), device=hessian.device)
    if by_importance:
        order = hessian.diagonal().argsort(descending=True, stable=True)
    for step in DAMPING_STEPS:
        damped = hessian[order][:, order].double()
        damped.diagonal().add_(step * damping * damped.diagonal().mean())
        lower, failed = torch.linalg.cholesky_ex(damped)
        if failed:
            continue
        factor, failed = torch.linalg.cholesky_ex(torch.cholesky_inverse(lower), upper=True)
        if not failed and factor.isfinite().all():
            return Curvature(order, factor, step * damping)
    return flat_curvature(len(hessian), hessian.device)


def correct_drift(
    weight: Tensor, drift: Tensor, curvature: Curvature, share: float, lag: Tensor | None = None
) -> Tensor:
    """Move `weight` toward the one that maps quantized inputs to the original outputs.

    With `lag`, those outputs also make up for what the residual stream lacks.
    """
    if curvature.damping is None:
        return weight
    pull = weight @ drift if lag is None else weight @ drift + lag
    step = pull[:, curvature.order].double() @ curvature.factor.T @ curvature.factor
    return weight + share * step.float()[:, curvature.order.argsort()]


def gptq(weight: Tensor, curvature: Curvature, scheme: Scheme, solver: Solver) -> GptqResult:
    return gptq_together([weight], [curvature], scheme, solver)[0]


def gptq_under(
    weight: Tensor, curvature: Curvature, given: QuantizedWeight, grid: Grid, fused: bool
) -> GptqResult:
    """Find new codes for the scales of `given`."""
    scales, order = given.fine_scales, curvature.order
    offsets = replace(given, codes=torch.zeros_like(given.codes)).dequantize()
    scales = torch.where(scales == 0, NEARLY_ZERO, scales)
    column_scales = scales.T[order // (weight.shape[1] // scales.shape[1])].unsqueeze(0)
    columns = (weight - offsets).T[order].contiguous().unsqueeze(0)
    spread = _spread(curvature).unsqueeze(0)
    (values,) = _round_columns(columns, column_scales, spread, grid, fused, lambda _: None)
    unrounded = grid.confine(values[order.argsort()].T.contiguous())
    return GptqResult(replace(given, codes=grid.nearest(unrounded).to(torch.int8)), unrounded)


def importance_of(curvature: Curvature) -> Tensor:
    """Return how much each column's error costs, in the columns' own order."""
    diagonal = curvature.factor.diagonal()
    return (diagonal.min() / diagonal).square().float()[curvature.order.argsort()]


def _spread(curvature: Curvature) -> Tensor:
    return (curvature.factor / curvature.factor.diagonal().unsqueeze(1)).float().T


def gptq_together(
    weights: Sequence[Tensor], curvatures: Sequence[Curvature], scheme: Scheme, solver: Solver
) -> list[GptqResult]:
    """Solve matrices of one shape, such as experts, in a single loop over their columns."""
    size, grid = scheme.group_size, scheme.grid
    orders = [curvature.order for curvature in curvatures]
    importances = list(map(importance_of, curvatures))
    # Transposed, so that the column at hand is contiguous.
    columns = _stacked([w.T[order].contiguous() for w, order in zip(weights, orders, strict=True)])
    spread = _stacked(list(map(_spread, curvatures)))
    column_scales = torch.empty_like(columns)

    def set_scales(block: range) -> None:
        """Search the scales of the groups that begin in the block, or all at the first block."""
        at_once = solver.by_importance or COLUMNS_PER_BLOCK % size
        if at_once and block.start:
            return
        part = slice(None) if at_once else slice(block.start, block.stop)
        for n, order in enumerate(orders):
            values = weights[n] if at_once else columns[n, part].T
            found = search_scales(values, importances[n][part], scheme, solver.search, solver.fused)
            column_scales[n, part] = found.float().T[order[: values.shape[1]] // size]

    solved = _round_columns(columns, column_scales, spread, grid, solver.fused, set_scales)
    results = []
    for values, scales, order in zip(solved, column_scales, orders, strict=True):
        places = order.argsort()
        unrounded = values[places].T.contiguous()
        stored = scales[places[::size]].T.to(scheme.dtype).contiguous()
        quantized = QuantizedWeight(grid.nearest(unrounded).to(torch.int8), stored)
        results.append(GptqResult(quantized, grid.confine(unrounded)))
    return results


def with_random_codes(start: GptqResult, grid: Grid, seed: int) -> GptqResult:
    """Keep the scales, and draw every code with equal chances."""
    codes, random = start.weight.codes, torch.Generator().manual_seed(seed)
    places = len(grid.codes) * torch.rand(codes.shape, generator=random) - 0.5
    unrounded = (grid.low + grid.codes.step * places).to(codes.device)
    weight = replace(start.weight, codes=grid.nearest(unrounded).to(torch.int8))
    return GptqResult(weight, unrounded)


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Stack, without a copy of a lone matrix, which may be very large."""
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _round_columns(
    columns: Tensor,
    scales: Tensor,
    spread: Tensor,
    grid: Grid,
    fused: bool,
    set_scales: Callable[[range], None],
) -> Tensor:
    """Return `[matrices, columns, rows]` values over their scales, each just before its rounding.

    `spread[:, j, i]` is the share of column i's error that column j makes up for.
    """
    unrounded, count = torch.empty_like(columns), columns.shape[1]
    round_block = gptq_kernels().round_block if fused else _round_block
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


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    if len(vectors) == 1:  # a matrix-vector product is quicker than a batch of one
        return vectors[0] @ matrices[0]
    return (vectors.unsqueeze(1) @ matrices).squeeze(1)
