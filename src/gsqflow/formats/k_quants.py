"""The search for a K-quant's scales: a float16 for 256 weights, times an integer for each 16."""

import torch
from torch import Tensor

from gsqflow.formats.chunks import cache_sized
from gsqflow.formats.grid import Grid, QuantizedWeight, storable_scales
from gsqflow.formats.scale_search import ScaleSearch, Scheme, search_scales
from gsqflow.formats.table import SUB_BLOCK

# By bits. Q2_K's have no sign, so a whole block's codes lean to one side.
MULTIPLIERS = {2: range(16), 3: range(-32, 32)}


def search_k_scales(
    weight: Tensor, importance: Tensor, scheme: Scheme, search: ScaleSearch, fused: bool
) -> QuantizedWeight:
    """Return the scales and multipliers with the least error, beside codes of zero."""
    grid, multipliers = scheme.grid, MULTIPLIERS[int(scheme.grid.bits)]
    free = search_scales(weight, importance, Scheme(grid, SUB_BLOCK, torch.float32), search, fused)
    free = free.view(len(weight), -1, scheme.group_size // SUB_BLOCK)
    # The largest of a block's free scales takes the largest multiplier.
    largest = free.gather(-1, free.abs().argmax(-1, keepdim=True)) / max(multipliers, key=abs)
    trials = [largest, -largest] if multipliers.start == 0 else [largest]
    scales = storable_scales(torch.stack(trials), scheme.dtype)

    groups = weight.reshape(*free.shape, SUB_BLOCK)
    importance = importance if search.weighted else torch.ones_like(importance)
    by_block, chosen, best = importance.view(groups.shape[1:]), [], []
    for rows in cache_sized(len(weight), weight.device, weight.shape[1]):
        steps = scales[:, rows].float().unsqueeze(-1)
        errors = torch.stack(
            [_errors(groups[rows], by_block, m * steps, grid) for m in multipliers]
        )
        least, places = errors.min(0)
        trial = least.sum(-1, keepdim=True).argmin(0, keepdim=True)
        best.append(scales[:, rows].gather(0, trial)[0, ..., 0])
        chosen.append(places.take_along_dim(trial, 0)[0].flatten(1) + multipliers.start)
    codes = torch.zeros_like(weight, dtype=torch.int8)
    return QuantizedWeight(codes, torch.cat(best), torch.cat(chosen).to(torch.int8))


def _errors(groups: Tensor, by_block: Tensor, scales: Tensor, grid: Grid) -> Tensor:
    rounded = grid.nearest((groups / scales).nan_to_num_()).mul_(scales)
    return rounded.sub_(groups).square_().mul_(by_block).sum(-1)
