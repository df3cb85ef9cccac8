"""The search for each group's scale, for evenly spaced codes. GGUF types have a `Scaling`."""

from collections.abc import Callable

import torch
from torch import Tensor

from gsqflow.formats.base import CodeFormat
from gsqflow.formats.chunks import tiles
from gsqflow.formats.grid import Grid
from gsqflow.formats.weight import storable_scales

# By `gptq.scale_search`: how many factors shrink the widest scale, and the power of an error.
FACTORS = {"weighted": 40, "paper": 80}
POWERS = {"weighted": 2.0, "paper": 2.4}
LEAST_SHRINK = 0.21
# The best scale is a smaller fraction of the largest weight for a coarse grid, or a whole row.
LEAST_DEEP_SHRINK, LONGEST_GROUP = 0.05, 128


def best_scales(
    groups: Tensor, importance: Tensor, candidates: Tensor, grid: Grid, power: float
) -> Tensor:
    """Choose among `[candidates, rows, groups]` scales for `[rows, groups, size]` weights."""
    if power == 2:
        by_group = groups.permute(1, 2, 0), importance, candidates.permute(2, 0, 1)
        return candidates.gather(0, grid.best_trials(*by_group, None).permute(1, 2, 0))[0]

    def error(scale: Tensor) -> Tensor:
        miss = grid.nearest(groups / scale).mul_(scale).sub_(groups)
        return miss.abs_().pow_(power).mul_(importance).sum(-1)

    errors = torch.stack([error(scale) for scale in candidates.unsqueeze(-1)])
    return candidates.gather(0, errors.argmin(0, keepdim=True))[0]


def search_scales(
    weight: Tensor, importance: Tensor, weight_format: CodeFormat, search: str, fused: bool = False
) -> Tensor:
    """Return each group's best scale. The paper's search ignores the columns' importance."""
    choose: Callable[..., Tensor] = best_scales
    if fused:
        from gsqflow.methods.gptq import kernels  # late, since Triton may be absent

        choose = kernels.best_scales
    grid, size, dtype = weight_format.grid, weight_format.group_size, weight_format.dtype
    groups = weight.reshape(len(weight), -1, size)
    importance = (importance if search == "weighted" else torch.ones_like(importance)).view(
        -1, size
    )
    best = torch.empty(groups.shape[:2], dtype=dtype, device=weight.device)
    factors = _factors(grid, size, weight_format.signed, search).to(weight.device).view(-1, 1, 1)
    for some, rows in tiles(groups.shape[1], len(weight), weight.device, size):
        tile = groups[rows, some]
        widest = 2 * tile.abs().amax(-1) / (grid.high - grid.low)
        candidates = storable_scales(factors * widest, dtype).float()
        best[rows, some] = choose(tile, importance[some], candidates, grid, POWERS[search])
    return best


def _factors(grid: Grid, size: int, signed: bool, search: str) -> Tensor:
    factors = torch.linspace(1.0, LEAST_SHRINK, FACTORS[search])
    if search == "weighted" and (grid.is_symmetric or size > LONGEST_GROUP):
        factors = LEAST_DEEP_SHRINK ** torch.linspace(0, 1, 2 * FACTORS[search])
    return torch.cat([factors, -factors]) if signed and not grid.is_symmetric else factors
