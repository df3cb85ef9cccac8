"""GPTQ: round column by column, and let the later columns make up for each error.

There are two loops, which differ in how they get their scales. Evenly spaced codes search one for
each group. A GGUF type fits each sub-block's when its turn comes. Both take a block of 128 columns
at a time, and update all later columns only after it, in one matrix product.

The loops hold `[matrices, columns, rows]`, so that the column at hand is contiguous, and have the
columns in the order of rounding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gsqflow.config.recipe import Gptq
from gsqflow.formats.base import CodeFormat, GgufFormat
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.grid import Grid, UniformGrid, Unrounded
from gsqflow.formats.scaling import divisors
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.log import logger
from gsqflow.methods.gptq.inverse_hessian import (
    InverseHessian,
    KeptTogether,
    invert_hessian,
    shrunk,
)
from gsqflow.methods.gptq.scale_search import search_scales
from gsqflow.methods.gptq.vectors import VectorRounder

COLUMNS_PER_BLOCK = 128


@dataclass(frozen=True)
class Solver:
    """How codes and scales are found."""

    settings: Gptq
    fused: bool = False  # whether Triton kernels may be used

    @property
    def by_importance(self) -> bool:
        """Otherwise columns keep their order, and scales are searched as their groups come up."""
        return self.settings.order == "importance"

    def invert(
        self, name: str, hessian: Tensor, together: KeptTogether, more_damping: float = 0.0
    ) -> InverseHessian:
        """Shrink and invert the Hessian of `name`, and warn if it is singular."""
        hessian = shrunk(hessian, self.settings.shrinkage)
        damping = self.settings.damping + more_damping
        inverse = invert_hessian(hessian, damping, self.by_importance, together)
        if inverse.damping != damping:
            remedy = f"damped by {inverse.damping:g}" if inverse.damping else "not used"
            logger.warning("The Hessian of %s is singular, and was %s.", name, remedy)
        return inverse

    def search_scales(self, weight: Tensor, importance: Tensor, uniform: CodeFormat) -> Tensor:
        return search_scales(weight, importance, uniform, self.settings.scale_search, self.fused)


@dataclass(frozen=True)
class GptqResult:
    weight: QuantizedWeight
    unrounded: Tensor  # each value over its scale, just before it was rounded
    metric: Tensor | None = None  # by which a codebook's vectors were rounded

    def rows(self, index: slice) -> "GptqResult":
        return GptqResult(self.weight.rows(index), self.unrounded[index], self.metric)

    def unrounded_tensors(self, linear: str) -> dict[str, Tensor]:
        return Unrounded(self.unrounded, self.metric).tensors(linear)


def gptq(
    weight: Tensor, inverse: InverseHessian, weight_format: CodeFormat, solver: Solver
) -> GptqResult:
    """Quantize one matrix. The order of `inverse` must suit `KeptTogether.of(weight_format)`."""
    return gptq_together([weight], [inverse], weight_format, solver)[0]


def gptq_together(
    weights: Sequence[Tensor],
    inverses: Sequence[InverseHessian],
    weight_format: CodeFormat,
    solver: Solver,
) -> list[GptqResult]:
    """Quantize matrices of one shape, such as experts, in a single loop over their columns."""
    if isinstance(weight_format, GgufFormat):
        return _gptq_gguf(weights, inverses, weight_format, solver)
    return _gptq_uniform(weights, inverses, weight_format, solver)


def _gptq_uniform(
    weights: Sequence[Tensor],
    inverses: Sequence[InverseHessian],
    weight_format: CodeFormat,
    solver: Solver,
) -> list[GptqResult]:
    grid, group_size, width = weight_format.grid, weight_format.group_size, weights[0].shape[1]
    columns = _ordered_columns(weights, inverses)
    feedback = _stack([inverse.error_feedback() for inverse in inverses])
    importances = [inverse.importance() for inverse in inverses]
    scales, unrounded = torch.empty_like(columns), torch.empty_like(columns)

    # A group's scale can wait for its block only if all its columns are in that block.
    search_first = solver.by_importance or COLUMNS_PER_BLOCK % group_size != 0
    if search_first:
        for matrix, inverse in enumerate(inverses):
            by_group = solver.search_scales(weights[matrix], importances[matrix], weight_format)
            scales[matrix] = by_group.float().T[inverse.order // group_size]

    for start in range(0, width, COLUMNS_PER_BLOCK):
        stop = min(start + COLUMNS_PER_BLOCK, width)
        if not search_first:
            for matrix, importance in enumerate(importances):
                values = columns[matrix, start:stop].T
                by_group = solver.search_scales(values, importance[start:stop], weight_format)
                scales[matrix, start:stop] = by_group.float().T.repeat_interleave(group_size, 0)
        block = range(start, stop)
        errors = _round_columns(unrounded, columns, scales, feedback, block, grid, solver.fused)
        columns[:, stop:].baddbmm_(feedback[:, stop:, start:stop], errors, alpha=-1)

    results = []
    for matrix, inverse in enumerate(inverses):
        positions = inverse.order.argsort()
        values = unrounded[matrix, positions].T.contiguous()
        stored = scales[matrix, positions[::group_size]].T.to(weight_format.dtype).contiguous()
        weight = QuantizedWeight(grid.nearest(values).to(torch.int8), stored)
        results.append(GptqResult(weight, grid.confine(values)))
    return results


def _gptq_gguf(
    weights: Sequence[Tensor],
    inverses: Sequence[InverseHessian],
    weight_format: GgufFormat,
    solver: Solver,
) -> list[GptqResult]:
    grid, scaling, width = weight_format.grid, weight_format.SCALING, weights[0].shape[1]
    size = scaling.sub_block
    feedback = _stack([inverse.error_feedback() for inverse in inverses])
    importance = torch.stack([inverse.importance()[inverse.order] for inverse in inverses])
    vectors = None
    if isinstance(grid, Codebook):
        vectors = VectorRounder(grid, feedback, importance, solver.fused)
        importance = vectors.importance
    columns = _ordered_columns(weights, inverses)
    unrounded = torch.empty_like(columns)

    # `d` and `dmin` are settled first, since the sub-blocks that share them come up far apart.
    by_matrix = []
    for matrix, inverse in enumerate(inverses):
        unsorted = importance[matrix, inverse.order.argsort()]
        by_sub_block = weight_format.block_scales(weights[matrix], unsorted)
        by_matrix.append(by_sub_block[inverse.order[::size] // size])
    block_scales = torch.stack(by_matrix)

    sub_blocks: list[QuantizedWeight] = []
    for start in range(0, width, COLUMNS_PER_BLOCK):
        stop = min(start + COLUMNS_PER_BLOCK, width)
        errors = torch.empty_like(columns[:, start:stop])
        for first in range(start, stop, size):
            here, done = slice(first, first + size), first - start
            # Fit the sub-block's scale and min to its weights as the earlier errors left them.
            values = columns[:, here] - feedback[:, here, start:first] @ errors[:, :done]
            d_and_dmin = block_scales[:, first // size]
            fitted = scaling.fit(grid, values, importance[:, here], d_and_dmin, solver.fused)
            values = values if fitted.offsets is None else values - fitted.offsets
            steps = divisors(fitted.fine_scales)
            if vectors:
                codes, scaled, new_errors = vectors.round(values, steps, first)
            else:
                scaled, steps = torch.empty_like(values), steps.expand_as(values).contiguous()
                new_errors = _round_columns(
                    scaled, values, steps, feedback[:, here, here], range(size), grid, solver.fused
                )
                codes = grid.nearest(scaled)
            unrounded[:, here], errors[:, done : done + size] = scaled, new_errors
            sub_blocks.append(replace(fitted, codes=codes.to(torch.int8)))
        columns[:, stop:].baddbmm_(feedback[:, stop:, start:stop], errors, alpha=-1)

    solved, results = QuantizedWeight.joined(sub_blocks, 1), []
    for matrix, inverse in enumerate(inverses):
        positions = inverse.order.argsort()
        weight = _as_stored(solved.rows(matrix), positions, weight_format.group_size // size)
        values = grid.confine(unrounded[matrix, positions].T.contiguous())
        metric = None
        if vectors:
            metric = vectors.metric[matrix, positions[:: grid.vector] // grid.vector]
        results.append(GptqResult(weight, values, metric))
    return results


def _round_columns(
    unrounded: Tensor,
    columns: Tensor,
    scales: Tensor,
    feedback: Tensor,
    block: range,
    grid: Grid,
    fused: bool,
) -> Tensor:
    """Round the columns of `block` in turn, filling in `unrounded`. Return their errors."""
    if fused and isinstance(grid, UniformGrid):
        from gsqflow.methods.gptq import kernels  # late, since Triton may be absent

        return kernels.round_columns(unrounded, columns, scales, feedback, block, grid)
    errors = torch.empty_like(columns[:, block.start : block.stop])
    for done, index in enumerate(block):
        correction = _times(feedback[:, index, block.start : index], errors[:, :done])
        column = columns[:, index] - correction
        unrounded[:, index] = column / scales[:, index]
        errors[:, done] = column - grid.nearest(unrounded[:, index]) * scales[:, index]
    return errors


def with_random_codes(solved: GptqResult, grid: Grid, seed: int) -> GptqResult:
    """Keep the scales, and draw every code with the same probability."""
    codes = solved.weight.codes
    unrounded = grid.draw(codes.shape, torch.Generator().manual_seed(seed)).to(codes.device)
    weight = replace(solved.weight, codes=grid.nearest(unrounded).to(torch.int8))
    return GptqResult(weight, unrounded)


def _ordered_columns(weights: Sequence[Tensor], inverses: Sequence[InverseHessian]) -> Tensor:
    pairs = zip(weights, inverses, strict=True)
    return _stack([weight.T[inverse.order].contiguous() for weight, inverse in pairs])


def _as_stored(solved: QuantizedWeight, positions: Tensor, per_block: int) -> QuantizedWeight:
    """Undo the loop's order and transposition, and keep one `d` and `dmin` for each block."""

    def unsorted(part: Tensor) -> Tensor:
        size = len(positions) // len(part)
        return part[positions[::size] // size].T.contiguous()

    weight = solved.map(unsorted)
    d, dmin = weight.scales, weight.min_scales
    dmin = None if dmin is None else dmin[:, ::per_block].contiguous()
    return replace(weight, scales=d[:, ::per_block].contiguous(), min_scales=dmin)


def _stack(tensors: list[Tensor]) -> Tensor:
    """Stack, without a copy of a lone matrix, which may be very large."""
    return tensors[0].unsqueeze(0) if len(tensors) == 1 else torch.stack(tensors)


def _times(vectors: Tensor, matrices: Tensor) -> Tensor:
    if len(vectors) == 1:  # a matrix-vector product is quicker than a batch of one
        return vectors[0] @ matrices[0]
    return (vectors.unsqueeze(1) @ matrices).squeeze(1)
