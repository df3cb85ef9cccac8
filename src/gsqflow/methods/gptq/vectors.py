"""GPTQ's rounding for a codebook, which takes a whole vector of columns at once."""

import torch
from torch import Tensor

from gsqflow.formats.codebooks import Codebook


class VectorRounder:
    """Tensors have the layout and the order of the loops in solver.py."""

    def __init__(
        self, grid: Codebook, sub_block: int, feedback: Tensor, importance: Tensor, fused: bool
    ) -> None:
        self._grid, self._fused = grid, fused
        # A vector's miss is its diagonal block of `feedback` times the errors that it passes on.
        blocks = _diagonal_blocks(feedback, grid.vector)
        identity = torch.eye(grid.vector, device=blocks.device).expand_as(blocks)
        miss_to_errors = torch.linalg.solve_triangular(blocks, identity, upper=False)
        # A miss costs the squared length of `metric @ miss`.
        metric = importance.sqrt().view(*blocks.shape[:3], 1) * miss_to_errors
        diagonal = metric.square().sum(-2)
        self.metric = (metric / diagonal.mean(-1).sqrt()[..., None, None]).contiguous()
        self.importance = diagonal.flatten(1)  # of a miss in one column alone
        # For each sub-block: from its misses to its errors, and to what its later columns give up.
        by_sub_block = miss_to_errors.unflatten(1, (-1, sub_block // grid.vector))
        spread = by_sub_block.permute(0, 1, 3, 4, 2).diag_embed(dim1=2, dim2=4)
        self._to_errors = spread.flatten(4).flatten(2, 3)
        self._to_later = _diagonal_blocks(feedback, sub_block) @ self._to_errors

    def round(self, values: Tensor, steps: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Round the sub-block from column `first`. Return codes, unrounded values and errors."""
        size, width = self._grid.vector, values.shape[1]
        unrounded, to_later, found = values / steps, self._to_later[:, first // width], []
        for start in range(0, width, size):
            stop = start + size
            vector, metric = unrounded[:, start:stop], self.metric[:, (first + start) // size]
            found.append(self._grid.ranked(vector, metric, 1, self._fused)[0][:, 0])
            if stop < width:
                fractions = to_later[:, stop:, start:stop]
                unrounded[:, stop:].baddbmm_(fractions, vector - found[-1], alpha=-1)
        codes = torch.cat(found, 1)
        errors = self._to_errors[:, first // width].bmm((unrounded - codes).mul_(steps))
        return codes, unrounded, errors


def _diagonal_blocks(matrices: Tensor, size: int) -> Tensor:
    """Return `[matrices, blocks, size, size]`."""
    by_block = matrices.unflatten(2, (-1, size)).unflatten(1, (-1, size))
    return by_block.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
