"""Triton kernels for GPTQ: the search for scales, and the loop over one block of columns."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from gsqflow.formats.grid import Grid
from gsqflow.formats.kernels import WEIGHTS_PER_PROGRAM, nearest


@triton.jit
def scale_kernel(
    best, weights, importance, candidates, groups, groups_per_row,
    CANDIDATES: tl.constexpr, GROUP: tl.constexpr, POWER: tl.constexpr,
    levels, LOW: tl.constexpr, HIGH: tl.constexpr, LEVELS: tl.constexpr,
    WIDTH: tl.constexpr, GROUPS: tl.constexpr,
):  # fmt: skip
    group = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    column = tl.arange(0, WIDTH)[None, :]
    used = group < groups
    inside = used[:, None] & (column < GROUP)
    values = tl.load(weights + group[:, None] * GROUP + column, inside, 0.0)
    cost_weights = tl.load(
        importance + (group % groups_per_row)[:, None] * GROUP + column, inside, 0.0
    )
    pointers = candidates + group
    chosen = tl.load(pointers, used, 1.0)
    least = tl.full((GROUPS,), float("inf"), tl.float32)
    for _ in range(CANDIDATES):
        scale = tl.load(pointers, used, 1.0)
        miss = nearest(values / scale[:, None], levels, LOW, HIGH, LEVELS) * scale[:, None] - values
        cost = miss * miss
        if POWER != 2:
            cost = tl.exp2(tl.log2(tl.maximum(cost, 1e-30)) * (POWER / 2))
        error = tl.sum(cost * cost_weights, 1)
        chosen = tl.where(error < least, scale, chosen)
        least = tl.minimum(error, least)
        pointers += groups
    tl.store(best + group, chosen, used)


@triton.jit
def column_kernel(
    unrounded, errors, columns, scales, feedback, count, rows,
    levels, LOW: tl.constexpr, HIGH: tl.constexpr, LEVELS: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Take a few rows through all the block's columns. Rows are independent."""
    matrix = tl.program_id(1).to(tl.int64)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    offset = tl.arange(0, BLOCK)
    first, present = matrix * count, offset < count
    inside = present[None, :] & (row < rows)[:, None]
    values = tl.load(columns + (first + offset)[None, :] * rows + row[:, None], inside, 0.0)
    for index in range(BLOCK):
        used = row < tl.where(index < count, rows, 0)
        column = tl.sum(tl.where(offset[None, :] == index, values, 0.0), 1)
        scale = tl.load(scales + (first + index) * rows + row, used, 1.0)
        value = tl.div_rn(column, scale)
        error = column - nearest(value, levels, LOW, HIGH, LEVELS) * scale
        tl.store(unrounded + (first + index) * rows + row, value, used)
        tl.store(errors + (matrix * BLOCK + index) * rows + row, error, used)
        fractions = tl.load(feedback + (matrix * BLOCK + index) * BLOCK + offset)
        values -= error[:, None] * fractions[None, :]


def best_scales(
    groups: Tensor, importance: Tensor, candidates: Tensor, grid: Grid, power: float
) -> Tensor:
    """Choose among `[candidates, rows, groups]` scales for `[rows, groups, size]` weights."""
    best = candidates.new_empty(groups.shape[:2])
    width = triton.next_power_of_2(groups.shape[2])
    per_program = max(1, WEIGHTS_PER_PROGRAM // width)
    tensors = (tensor.contiguous() for tensor in (groups, importance, candidates))
    scale_kernel[(triton.cdiv(best.numel(), per_program),)](
        best, *tensors, best.numel(), best.shape[1],
        len(candidates), groups.shape[2], power,
        *grid.rounding_on(groups.device), width, per_program,
    )  # fmt: skip
    return best


def round_columns(
    columns: Tensor, scales: Tensor, feedback: Tensor, grid: Grid
) -> tuple[Tensor, Tensor]:
    """Return the unrounded values and the errors of a block of `[matrices, columns, rows]`."""
    columns, scales = columns.contiguous(), scales.expand_as(columns).contiguous()
    matrices, count, rows = columns.shape
    size = triton.next_power_of_2(count)
    unrounded, errors = torch.empty_like(columns), columns.new_empty(matrices, size, rows)
    within = torch.nn.functional.pad(feedback.mT, (0, size - count) * 2).contiguous()
    per_program = max(1, WEIGHTS_PER_PROGRAM // size)
    column_kernel[(triton.cdiv(rows, per_program), matrices)](
        unrounded, errors, columns, scales, within, count, rows,
        *grid.rounding_on(columns.device), size, per_program,
    )  # fmt: skip
    return unrounded, errors[:, :count]
