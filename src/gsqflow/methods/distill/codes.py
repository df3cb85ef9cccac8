"""Codes that distillation can train: each has a real offset, and their sum is rounded."""

from typing import Any

import torch
from torch import Tensor

from gsqflow.formats.grid import Grid

LEAST_OFFSET = 0.5  # in steps of the grid; a vector whose offsets are all smaller keeps its codes


def offset_codes(packed: Tensor, offsets: Tensor, grid: Grid) -> Tensor:
    """Round `packed + spacing * offsets` to float32 codes, with a straight-through gradient."""
    return _Rounding.apply(offsets, packed, grid)


class _Rounding(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, offsets: Tensor, packed: Tensor, grid: Grid) -> Tensor:
        context.spacing = grid.spacing
        offsets, codes = offsets.reshape(-1, grid.vector), packed.float()
        # Few vectors are this far out, and searching a codebook for all would outlast the step.
        far = (offsets.abs().flatten() >= LEAST_OFFSET).nonzero()[:, 0] // grid.vector
        if len(far := far.unique_consecutive()):
            vectors = codes.view_as(offsets)
            with torch.autocast(codes.device.type, enabled=False):
                vectors[far] = grid.nearest(vectors[far] + grid.spacing * offsets[far])
        return codes

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.spacing * gradient, None, None
