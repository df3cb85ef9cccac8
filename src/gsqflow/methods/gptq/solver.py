"""GPTQ: round column by column, and let the later columns make up for each error.

There are two loops, which differ in how they get their scales. Plain codes search one for each
group. A GGUF type, or codes with biases, fit each sub-block's when its turn comes. Both take a
block of 128 columns at a time, and pass it the errors of all earlier blocks in one matrix product.

The loops hold `[matrices, columns, rows]`, so that the column at hand is contiguous, and have the
columns in the order of rounding. A column that is done holds its unrounded values.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from gsqflow.config.recipe import Gptq
from gsqflow.device import drift_type, portions
from gsqflow.formats.base import CodeFormat, FittedFormat
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.compiled import as_array, cpu_kernels
from gsqflow.formats.grid import Grid, Unrounded
from gsqflow.formats.scaling import divisors, is_dominated
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.log import logger
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether, invert_hessian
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
        damping, shrinkage = self.settings.damping + more_damping, self.settings.shrinkage
        inverse = invert_hessian(hessian, damping, self.by_importance, together, shrinkage)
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

    @classmethod
    def joined(cls, results: Sequence["GptqResult"]) -> "GptqResult":
        """Join the results for different rows under one Hessian."""
        if len(results) == 1:
            return results[0]
        weight = QuantizedWeight.joined([result.weight for result in results])
        return cls(weight, torch.cat([result.unrounded for result in results]), results[0].metric)

    def on_host(self) -> "GptqResult":
        return GptqResult(self.weight.map(Tensor.cpu), self.unrounded.cpu(), self.metric)

    def unrounded_tensors(self, linear: str) -> dict[str, Tensor]:
        return Unrounded(self.unrounded, self.metric).tensors(linear)


def gptq(
    weight: Tensor, inverse: InverseHessian, weight_format: CodeFormat, solver: Solver
) -> GptqResult:
    """Quantize one matrix. The order of `inverse` must suit `KeptTogether.of(weight_format)`."""
    count = math.ceil(weight.numel() / portions(weight.device).solved_weights)
    solved = (
        gptq_together([rows], [inverse], weight_format, solver) for rows in weight.chunk(count)
    )
    return GptqResult.joined([result for (result,) in solved])


def gptq_together(
    weights: Sequence[Tensor],
    inverses: Sequence[InverseHessian],
    weight_format: CodeFormat,
    solver: Solver,
) -> list[GptqResult]:
    """Quantize matrices of one shape, such as experts, in a single loop over their columns."""
    if isinstance(weight_format, FittedFormat):
        return _gptq_fitted(weights, inverses, weight_format, solver)
    return _gptq_uniform(weights, inverses, weight_format, solver)


def _gptq_uniform(
    weights: Sequence[Tensor],
    inverses: Sequence[InverseHessian],
    weight_format: CodeFormat,
    solver: Solver,
) -> list[GptqResult]:
    grid, group_size = weight_format.grid, weight_format.group_size
    columns = _ordered_columns(weights, inverses)
    feedback = _stack([inverse.error_feedback() for inverse in inverses])
    importances = [inverse.importance() for inverse in inverses]
    scales = torch.empty_like(columns)

    # A group's scale can wait for its block only if all its columns are in that block.
    search_first = solver.by_importance or COLUMNS_PER_BLOCK % group_size != 0
    if search_first:
        for matrix, inverse in enumerate(inverses):
            by_group = solver.search_scales(weights[matrix], importances[matrix], weight_format)
            scales[matrix] = by_group.float().T[inverse.order // group_size]

    for block, errors in _blocks(columns, feedback, inverses):
        if not search_first:
            for matrix, importance in enumerate(importances):
                values = columns[matrix, block].T
                by_group = solver.search_scales(values, importance[block], weight_format)
                scales[matrix, block] = by_group.float().T.repeat_interleave(group_size, 0)
        columns[:, block], errors[:] = _round_columns(
            columns[:, block], scales[:, block], feedback[:, block, block], grid, solver.fused
        )

    results = []
    for matrix, inverse in enumerate(inverses):
        positions = inverse.order.argsort()
        values = columns[matrix].index_select(0, positions).T.contiguous()
        stored = scales[matrix, positions[::group_size]].T.to(weight_format.dtype).contiguous()
        weight = QuantizedWeight(grid.nearest(values).to(torch.int8), stored)
        results.append(GptqResult(weight, grid.confine(values)))
    return results


def _gptq_fitted(
    weights: Sequence[Tensor],
    inverses: Sequence[InverseHessian],
    weight_format: FittedFormat,
    solver: Solver,
) -> list[GptqResult]:
    grid, size, width = weight_format.grid, weight_format.scaling.sub_block, weights[0].shape[1]
    feedback = _stack([inverse.error_feedback() for inverse in inverses])
    importance = torch.stack([inverse.importance()[inverse.order] for inverse in inverses])
    vectors = None
    if isinstance(grid, Codebook):
        vectors = VectorRounder(grid, size, feedback, importance, solver.fused)
        importance = vectors.importance

    # `d` and `dmin` are settled first, since the sub-blocks that share them come up far apart.
    columns, by_matrix = feedback.new_empty(len(weights), width, len(weights[0])), []
    for matrix, inverse in enumerate(inverses):
        transposed = weights[matrix].T.contiguous()
        torch.index_select(transposed, 0, inverse.order, out=columns[matrix])
        unsorted = importance[matrix, inverse.order.argsort()]
        by_sub_block = weight_format.block_scales(transposed.T, unsorted)
        by_matrix.append(by_sub_block[inverse.order[::size] // size])
        del transposed
    block_scales = torch.stack(by_matrix)

    rounder = _BlockRounder(weight_format, feedback, importance, vectors, solver.fused)
    dominated = is_dominated(importance.unflatten(1, (-1, size))).any(0).tolist()
    blocks: list[QuantizedWeight] = []
    for block, errors in _blocks(columns, feedback, inverses):
        sub_blocks = slice(block.start // size, block.stop // size)
        d_and_dmin, wide = block_scales[:, sub_blocks], any(dominated[sub_blocks])
        weight, errors[:] = rounder.round(columns[:, block], d_and_dmin, block.start, wide)
        blocks.append(weight)

    solved, results = QuantizedWeight.joined(blocks, 1), []
    for matrix, inverse in enumerate(inverses):
        positions = inverse.order.argsort()
        weight = _as_stored(solved.rows(matrix), positions, weight_format.group_size // size)
        values = grid.confine(columns[matrix].index_select(0, positions)).T
        metric = None
        if vectors:
            metric = vectors.metric[matrix, positions[:: grid.vector] // grid.vector]
        results.append(GptqResult(weight, values, metric))
    return results


def _blocks(
    columns: Tensor, feedback: Tensor, inverses: Sequence[InverseHessian]
) -> Iterator[tuple[slice, Tensor]]:
    """Yield each block once it has made up for the earlier ones, and the place for its errors."""
    has_hessian = any(inverse.damping is not None for inverse in inverses)
    # Errors need few digits, and a CPU that has bfloat16 multiplies it four times as fast.
    errors = torch.empty_like(columns, dtype=drift_type(columns.device))
    for start in range(0, columns.shape[1], COLUMNS_PER_BLOCK):
        block = slice(start, start + COLUMNS_PER_BLOCK)
        if start and has_hessian:
            columns[:, block] -= feedback[:, block, :start].to(errors.dtype) @ errors[:, :start]
        yield block, errors[:, block]


@dataclass(frozen=True)
class _BlockRounder:
    """Takes a block of columns through a format's sub-blocks."""

    weight_format: FittedFormat
    feedback: Tensor
    importance: Tensor
    vectors: VectorRounder | None
    fused: bool

    def round(
        self, columns: Tensor, d_and_dmin: Tensor, start: int, wide: bool
    ) -> tuple[QuantizedWeight, Tensor]:
        """Return the weight and the errors of `columns`, the first of which is number `start`."""
        grid, scaling = self.weight_format.grid, self.weight_format.scaling
        (matrices, width, rows), size = columns.shape, scaling.sub_block
        block = slice(start, start + width)
        feedback, importance = self.feedback[:, block, block], self.importance[:, block]
        # The errors within a block move its weights too little to call for other trials.
        sub_blocks = columns.reshape(-1, size, rows), importance.reshape(-1, size)
        trials = scaling.trials(grid, *sub_blocks, d_and_dmin.flatten(0, 1), wide)
        by_sub_block = matrices, width // size, -1, rows
        all_steps, all_offsets = divisors(trials.fine_scales).view(by_sub_block), trials.offsets

        errors, chosen, codes = torch.empty_like(columns), [], []
        for number, first in enumerate(range(0, width, size)):
            here, steps = slice(first, first + size), all_steps[:, number]
            offsets = None if all_offsets is None else all_offsets.view(by_sub_block)[:, number]
            # Fit the sub-block's scale and min to its weights as the earlier errors left them.
            values = columns[:, here].baddbmm(
                feedback[:, here, :first], errors[:, :first], alpha=-1
            )
            best = grid.best_trials(values, importance[:, here], steps, offsets, self.fused)
            values = values if offsets is None else values.sub_(offsets.gather(1, best))
            chosen.append(best)
            if self.vectors:
                found, columns[:, here], errors[:, here] = self.vectors.round(
                    values, steps.gather(1, best), start + first
                )
                codes.append(found)
            else:
                columns[:, here], errors[:, here] = _round_columns(
                    values, steps.gather(1, best), feedback[:, here, here], grid, self.fused
                )
        fitted = scaling.chosen(trials, torch.cat(chosen, 1).view(-1, 1, rows))
        fitted = fitted.map(lambda part: part.view(matrices, -1, rows))
        rounded = torch.cat(codes, 1) if codes else grid.nearest(columns).to(torch.int8)
        return replace(fitted, codes=rounded), errors


def _round_columns(
    columns: Tensor, scales: Tensor, feedback: Tensor, grid: Grid, fused: bool
) -> tuple[Tensor, Tensor]:
    """Round columns in turn, under `scales` for each or all. Return unrounded values and errors."""
    if fused:
        from gsqflow.methods.gptq import kernels  # late, since Triton may be absent

        return kernels.round_columns(columns, scales, feedback, grid)
    unrounded = columns.clone(memory_format=torch.contiguous_format)
    errors = torch.empty_like(unrounded)
    if compiled := cpu_kernels(columns, fused):
        arrays = unrounded.numpy(), errors.numpy(), as_array(scales), feedback.numpy()
        compiled.round_columns(*arrays, *grid.levels)
        return unrounded, errors
    scales = scales.expand_as(columns)
    for index in range(columns.shape[1]):
        column = columns[:, index] - _times(feedback[:, index, :index], errors[:, :index])
        unrounded[:, index] = column / scales[:, index]
        errors[:, index] = column - grid.nearest(unrounded[:, index]) * scales[:, index]
    return unrounded, errors


def with_random_codes(solved: GptqResult, grid: Grid, seed: int) -> GptqResult:
    """Keep the scales, and draw every code with the same probability."""
    codes = solved.weight.codes
    unrounded = grid.draw(codes.shape, torch.Generator().manual_seed(seed)).to(codes.device)
    weight = replace(solved.weight, codes=grid.nearest(unrounded).to(torch.int8))
    return GptqResult(weight, unrounded)


def _ordered_columns(weights: Sequence[Tensor], inverses: Sequence[InverseHessian]) -> Tensor:
    pairs = zip(weights, inverses, strict=True)
    return _stack([weight.T.contiguous().index_select(0, each.order) for weight, each in pairs])


def _as_stored(solved: QuantizedWeight, positions: Tensor, per_block: int) -> QuantizedWeight:
    """Undo the loop's order and transposition, and keep one `d` and `dmin` for each block."""

    def unsorted(part: Tensor) -> Tensor:
        size = len(positions) // len(part)
        return part.index_select(0, positions[::size] // size).T.contiguous()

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
