"""GPTQ with searched, signed scales and columns taken in order of importance."""

from dataclasses import dataclass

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
    weight: Tensor, importance: Tensor, grid: Grid, group_size: int, dtype: torch.dtype
) -> Tensor:
    """Return each group's scale with the least squared error, weighted by column `importance`."""
    groups = weight.reshape(len(weight), -1, group_size)
    importance = importance.view(-1, group_size)
    best = torch.empty(groups.shape[:2], dtype=dtype, device=weight.device)
    factors = torch.tensor(SHRINK_FACTORS, device=weight.device)
    factors = torch.cat([factors, -factors]).view(-1, 1, 1, 1)
    for rows in cache_sized(len(weight), weight.device, weight.shape[1]):
        values = groups[rows]
        widest = 2 * values.abs().amax(-1, keepdim=True) / (grid.high - grid.low)
        candidates = storable_scales(factors * widest, dtype).float()
        errors = torch.stack(
            [
                grid.nearest(values / scale)
                .mul_(scale)
                .sub_(values)
                .square_()
                .mul_(importance)
                .sum(-1)
                for scale in candidates
            ]
        )
        best[rows] = candidates.squeeze(-1).gather(0, errors.argmin(0, keepdim=True))[0].to(dtype)
    return best


def gptq(
    weight: Tensor, curvature: Curvature, grid: Grid, group_size: int, scale_dtype: torch.dtype
) -> GptqResult:
    """Round `weight` column by column, passing each column's error on to the later ones."""
    order, restore = curvature.order, curvature.order.argsort()
    diagonal = curvature.factor.diagonal()
    importance = (diagonal.min() / diagonal).square().float()[restore]
    scales = search_scales(weight, importance, grid, group_size, scale_dtype)

    # Transposed, so that the column at hand is contiguous.
    columns = weight.T[order].contiguous()
    column_scales = scales.float().T[order // group_size].contiguous()
    spread = (curvature.factor / diagonal.unsqueeze(1)).float()
    unrounded = torch.empty_like(columns)
    for start in range(0, len(order), COLUMNS_PER_BLOCK):
        stop = min(start + COLUMNS_PER_BLOCK, len(order))
        errors = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            column = columns[index] - spread[start:index, index] @ errors[: index - start]
            unrounded[index] = column / column_scales[index]
            errors[index - start] = column - grid.nearest(unrounded[index]) * column_scales[index]
        columns[stop:].addmm_(spread[start:stop, stop:].T, errors, alpha=-1)

    unrounded = unrounded[restore].T.contiguous()
    codes = grid.nearest(unrounded).to(torch.int8)
    return GptqResult(
        QuantizedWeight(codes, scales), unrounded.clamp_(grid.low - 0.5, grid.high + 0.5)
    )
