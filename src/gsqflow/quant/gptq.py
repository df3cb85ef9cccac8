"""GPTQ with searched, signed scales and columns taken in order of importance."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from gsqflow.quant.chunks import cache_sized
from gsqflow.quant.grid import Grid, QuantizedWeight, storable_scales

SHRINK_FACTORS = torch.linspace(1.0, 0.21, 40).tolist()
DAMPING_STEPS = (1, 10, 100)
COLUMNS_PER_BLOCK = 128


@dataclass(frozen=True)
class Curvature:
    """A damped Hessian, in the form that the solver needs."""

    order: Tensor  # columns by descending diagonal
    factor: Tensor  # float64 upper Cholesky factor of the inverse, in that order
    damping: float | None  # None: no damping helped, and the solver rounds to nearest


@dataclass(frozen=True)
class GptqResult:
    weight: QuantizedWeight
    unrounded: Tensor  # each value over its scale, just before it was rounded


def remedy(curvature: Curvature, damping: float) -> str | None:
    """Say what was done about a singular Hessian, if it was one."""
    if curvature.damping == damping:
        return None
    return f"damped by {curvature.damping:g}" if curvature.damping else "not used"


def factorize(hessian: Tensor, damping: float) -> Curvature:
    """Factorize `hessian`, raising the damping until that works."""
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
    identity = torch.eye(len(order), dtype=torch.float64, device=hessian.device)
    return Curvature(order, identity, None)


def correct_drift(weight: Tensor, drift: Tensor, curvature: Curvature, share: float) -> Tensor:
    """Move `weight` toward the one that maps quantized inputs to the original outputs."""
    if curvature.damping is None:
        return weight
    pull = (weight @ drift)[:, curvature.order].double()
    step = pull @ curvature.factor.T @ curvature.factor
    return weight + share * step.float()[:, curvature.order.argsort()]


def search_scales(
    weight: Tensor,
    importance: Tensor,
    grid: Grid,
    group_size: int,
    dtype: torch.dtype,
    fused: bool = False,
) -> Tensor:
    """Return each group's scale with the least squared error, weighted by column `importance`."""
    groups = weight.reshape(len(weight), -1, group_size)
    importance = importance.view(-1, group_size)
    best = torch.empty(groups.shape[:2], dtype=dtype, device=weight.device)
    factors = torch.tensor(SHRINK_FACTORS, device=weight.device)
    factors = torch.cat([factors, -factors]).view(-1, 1, 1)
    for rows in cache_sized(len(weight), weight.device, weight.shape[1]):
        widest = 2 * groups[rows].abs().amax(-1) / (grid.high - grid.low)
        candidates = storable_scales(factors * widest, dtype).float()
        if fused:
            best[rows] = _kernels().best_scales(
                groups[rows], importance, candidates, grid.low, grid.high
            )
        else:
            best[rows] = _best_scales(groups[rows], importance, candidates, grid)
    return best


def _best_scales(groups: Tensor, importance: Tensor, candidates: Tensor, grid: Grid) -> Tensor:
    errors = [
        grid.nearest(groups / scale).mul_(scale).sub_(groups).square_().mul_(importance).sum(-1)
        for scale in candidates.unsqueeze(-1)
    ]
    return candidates.gather(0, torch.stack(errors).argmin(0, keepdim=True))[0]


def _kernels() -> ModuleType:
    return import_module("gsqflow.kernels.gptq")  # late, since Triton may be absent


def gptq(
    weight: Tensor,
    curvature: Curvature,
    grid: Grid,
    group_size: int,
    scale_dtype: torch.dtype,
    fused: bool = False,
) -> GptqResult:
    """Round `weight` column by column, passing each column's error on to the later ones."""
    return gptq_together([weight], [curvature], grid, group_size, scale_dtype, fused)[0]


def gptq_together(
    weights: Sequence[Tensor],
    curvatures: Sequence[Curvature],
    grid: Grid,
    group_size: int,
    scale_dtype: torch.dtype,
    fused: bool = False,
) -> list[GptqResult]:
    """Solve matrices of one shape, such as experts, in a single loop over their columns."""
    scales, columns, column_scales, spreads = [], [], [], []
    for weight, curvature in zip(weights, curvatures, strict=True):
        order, diagonal = curvature.order, curvature.factor.diagonal()
        importance = (diagonal.min() / diagonal).square().float()[order.argsort()]
        scales.append(search_scales(weight, importance, grid, group_size, scale_dtype, fused))
        # Transposed, so that the column at hand is contiguous.
        columns.append(weight.T[order].contiguous())
        column_scales.append(scales[-1].float().T[order // group_size].contiguous())
        spreads.append((curvature.factor / diagonal.unsqueeze(1)).float().T)
    solved = _round_columns(
        _stacked(columns), _stacked(column_scales), _stacked(spreads), grid, fused
    )

    results = []
    for values, curvature, own_scales in zip(solved, curvatures, scales, strict=True):
        unrounded = values[curvature.order.argsort()].T.contiguous()
        quantized = QuantizedWeight(grid.nearest(unrounded).to(torch.int8), own_scales)
        results.append(GptqResult(quantized, unrounded.clamp_(grid.low - 0.5, grid.high + 0.5)))
    return results


def _stacked(tensors: list[Tensor]) -> Tensor:
    """Stack, without a copy of a lone matrix, which may be very large."""
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _round_columns(
    columns: Tensor, scales: Tensor, spread: Tensor, grid: Grid, fused: bool
) -> Tensor:
    """Return `[matrices, columns, rows]` values over their scales, each just before its rounding.

    `spread[:, j, i]` is the share of column i's error that column j makes up for.
    """
    unrounded, count = torch.empty_like(columns), columns.shape[1]
    for start in range(0, count, COLUMNS_PER_BLOCK):
        block = range(start, stop := min(start + COLUMNS_PER_BLOCK, count))
        if fused:
            errors = _kernels().round_block(
                unrounded, columns, scales, spread, block, grid.low, grid.high
            )
        else:
            errors = _round_block(unrounded, columns, scales, spread, block, grid)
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
