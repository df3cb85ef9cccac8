"""The search for each group's scale."""

from dataclasses import dataclass
from importlib import import_module
from types import ModuleType

import torch
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Grid, storable_scales

LEAST_SHRINK = 0.21
# The best scale is a smaller share of the largest weight for a coarse grid, or a whole row.
LEAST_DEEP_SHRINK, LONGEST_GROUP = 0.05, 128


@dataclass(frozen=True)
class Scheme:
    """How a matrix is written as codes and scales."""

    grid: Grid
    group_size: int
    dtype: torch.dtype  # of the stored scales
    signed: bool = True


@dataclass(frozen=True)
class ScaleSearch:
    factors: int  # by which the widest scale is shrunk
    power: float  # of each weight's error
    weighted: bool  # whether a column's error counts by its importance


SEARCHES = {"weighted": ScaleSearch(40, 2.0, True), "paper": ScaleSearch(80, 2.4, False)}


def search_scales(
    weight: Tensor, importance: Tensor, scheme: Scheme, search: ScaleSearch, fused: bool = False
) -> Tensor:
    """Return each group's scale with the least error."""
    grid, size = scheme.grid, scheme.group_size
    groups = weight.reshape(len(weight), -1, size)
    importance = (importance if search.weighted else torch.ones_like(importance)).view(-1, size)
    best = torch.empty(groups.shape[:2], dtype=scheme.dtype, device=weight.device)
    factors = _factors(scheme, search).to(weight.device).view(-1, 1, 1)
    choose = gptq_kernels().best_scales if fused else _best_scales
    for rows in cache_sized(len(weight), weight.device, weight.shape[1]):
        widest = 2 * groups[rows].abs().amax(-1) / (grid.high - grid.low)
        candidates = storable_scales(factors * widest, scheme.dtype).float()
        best[rows] = choose(groups[rows], importance, candidates, grid, search.power)
    return best


def gptq_kernels() -> ModuleType:
    return import_module("gsqflow.methods.gptq.kernels")  # late, since Triton may be absent


def _factors(scheme: Scheme, search: ScaleSearch) -> Tensor:
    symmetric = scheme.grid.is_symmetric
    deep = search.weighted and (symmetric or scheme.group_size > LONGEST_GROUP)
    factors = torch.linspace(1.0, LEAST_SHRINK, search.factors)
    if deep:
        factors = LEAST_DEEP_SHRINK ** torch.linspace(0, 1, 2 * search.factors)
    return torch.cat([factors, -factors]) if scheme.signed and not symmetric else factors


def _best_scales(
    groups: Tensor, importance: Tensor, candidates: Tensor, grid: Grid, power: float
) -> Tensor:
    def error(scale: Tensor) -> Tensor:
        miss = grid.nearest(groups / scale).mul_(scale).sub_(groups)
        return (miss.square_() if power == 2 else miss.abs_().pow_(power)).mul_(importance).sum(-1)

    errors = torch.stack([error(scale) for scale in candidates.unsqueeze(-1)])
    return candidates.gather(0, errors.argmin(0, keepdim=True))[0]
