"""GPTQ by sub-blocks: each one's step and minimum are fitted to its weights as they then stand."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from gsqflow.formats.base import CodeFormat
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.scaling import Scaling, divisors
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.solver import (
    COLUMNS_PER_BLOCK,
    Curvature,
    GptqResult,
    Solver,
    importance_of,
    spread_of,
    stacked,
)


def gptq_by_sub_blocks(
    weights: Sequence[Tensor],
    curvatures: Sequence[Curvature],
    weight_format: CodeFormat,
    scaling: Scaling,
    solver: Solver,
) -> list[GptqResult]:
    """Solve matrices of one shape. Their curvatures must keep each sub-block's columns together."""
    grid, size, width = weight_format.grid, scaling.sub_block, weights[0].shape[1]
    orders = [curvature.order for curvature in curvatures]
    rounder = _Rounder(weight_format, curvatures, solver)
    columns = stacked([w.T[order].contiguous() for w, order in zip(weights, orders, strict=True)])
    block_scales = torch.stack(
        [
            scaling.block_scales(
                grid,
                weight.T.reshape(-1, size, len(weight)),
                importance[order.argsort()].view(-1, size),
                weight_format.group_size // size,
            )[order[::size] // size]
            for weight, importance, order in zip(weights, rounder.importance, orders, strict=True)
        ]
    )

    fitted: list[QuantizedWeight] = []
    unrounded, spread = torch.empty_like(columns), rounder.spread
    for start in range(0, width, COLUMNS_PER_BLOCK):
        stop = min(start + COLUMNS_PER_BLOCK, width)
        errors = torch.empty_like(columns[:, start:stop])
        for first in range(start, stop, size):
            own, done = slice(first, first + size), first - start
            values = columns[:, own] - spread[:, own, start:first] @ errors[:, :done]
            parts = scaling.fit(
                grid,
                values,
                rounder.importance[:, own],
                block_scales[:, first // size],
                solver.fused,
            )
            values = values if parts.offsets is None else values - parts.offsets
            steps = divisors(parts.fine_scales)
            codes, unrounded[:, own], errors[:, done : done + size] = rounder(values, steps, own)
            fitted.append(replace(parts, codes=codes.to(torch.int8)))
        columns[:, stop:].baddbmm_(spread[:, stop:, start:stop], errors, alpha=-1)

    whole, results = QuantizedWeight.joined(fitted, 1), []
    for number, order in enumerate(orders):
        places, metric = order.argsort(), rounder.metric
        results.append(
            GptqResult(
                _as_stored(whole.rows(number), places, weight_format.group_size // size),
                grid.confine(unrounded[number, places].T.contiguous()),
                None if metric is None else metric[number, places[:: grid.vector] // grid.vector],
            )
        )
    return results


def rounding_errors(
    weight: Tensor, importance: Tensor, weight_format: CodeFormat, scaling: Scaling, fused: bool
) -> Tensor:
    """Return the error of each weight, if all are fitted and rounded at once."""
    grid, size = weight_format.grid, scaling.sub_block
    values, importance = weight.T.reshape(-1, size, len(weight)), importance.view(-1, size)
    scales = scaling.block_scales(grid, values, importance, weight_format.group_size // size)
    parts = scaling.fit(grid, values, importance, scales, fused)
    values = values if parts.offsets is None else values - parts.offsets
    steps = divisors(parts.fine_scales)
    if isinstance(grid, Codebook):
        metric = importance.view(-1, grid.vector).sqrt().diag_embed()
        vectors = (values / steps).reshape(len(metric), grid.vector, -1)
        codes = grid.ranked(vectors, metric, 1, fused)[0].view(values.shape)
    else:
        codes = grid.nearest(values / steps)
    return (values - codes * steps).flatten(0, 1).T


def _as_stored(solved: QuantizedWeight, places: Tensor, per_block: int) -> QuantizedWeight:
    """From `[columns or sub-blocks, rows]` in GPTQ's order, with a scale for each sub-block."""

    def in_own_order(part: Tensor) -> Tensor:
        size = len(places) // len(part)
        return part[places[::size] // size].T.contiguous()

    weight = solved.map(in_own_order)
    by_block = {n: p for n, p in weight.parts().items() if n in ("scales", "min_scales")}
    return replace(weight, **{n: p[:, ::per_block].contiguous() for n, p in by_block.items()})


class _Rounder:
    """Rounds one sub-block of `[matrices, columns, rows]`, and spreads its errors within it."""

    def __init__(
        self, weight_format: CodeFormat, curvatures: Sequence[Curvature], solver: Solver
    ) -> None:
        self._grid, self._solver = weight_format.grid, solver
        self.spread = stacked(list(map(spread_of, curvatures)))
        self.importance = torch.stack([importance_of(each)[each.order] for each in curvatures])
        self.metric: Tensor | None = None
        if (size := self._grid.vector) > 1:
            # A vector's miss is this block times the errors that its columns pass on.
            by_vector = self.spread.unflatten(2, (-1, size)).unflatten(1, (-1, size))
            blocks = by_vector.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
            identity = torch.eye(size, device=blocks.device).expand_as(blocks)
            self._to_errors = torch.linalg.solve_triangular(blocks, identity, upper=False)
            metric = self.importance.sqrt().view(*blocks.shape[:3], 1) * self._to_errors
            self.importance = metric.square().sum(-2)
            self.metric = metric / self.importance.mean(-1).sqrt()[..., None, None]
            self.importance = self.importance.flatten(1)

    def __call__(self, values: Tensor, steps: Tensor, own: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Return the codes, the unrounded values and the errors."""
        grid, spread = self._grid, self.spread[:, own, own]
        unrounded = torch.empty_like(values)
        if not isinstance(grid, Codebook):
            scales, block = steps.expand_as(values).contiguous(), range(values.shape[1])
            errors = self._solver.round_block(grid)(unrounded, values, scales, spread, block, grid)
            return grid.nearest(unrounded), unrounded, errors
        assert self.metric is not None
        codes, errors = torch.empty_like(values), torch.empty_like(values)
        for start in range(0, values.shape[1], grid.vector):
            part, number = slice(start, start + grid.vector), (own.start + start) // grid.vector
            vector = values[:, part] - spread[:, part, :start] @ errors[:, :start]
            unrounded[:, part] = vector / steps
            best, _ = grid.ranked(unrounded[:, part], self.metric[:, number], 1, self._solver.fused)
            codes[:, part] = best[:, 0]
            errors[:, part] = self._to_errors[:, number] @ (vector - codes[:, part] * steps)
        return codes, unrounded, errors
