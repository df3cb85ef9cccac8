"""GPTQ's rounding for a codebook, which takes a whole vector of columns at once."""

import torch
from torch import Tensor

from gsqflow.formats.codebooks import Codebook


class VectorRounder:
    """Tensors have the layout and the order of the loops in solver.py."""

    def __init__(self, grid: Codebook, feedback: Tensor, importance: Tensor, fused: bool) -> None:
        self._grid, self._feedback, self._fused = grid, feedback, fused
        # A vector's miss is its diagonal block of `feedback` times the errors that it passes on.
        by_vector = feedback.unflatten(2, (-1, grid.vector)).unflatten(1, (-1, grid.vector))
        blocks = by_vector.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
        identity = torch.eye(grid.vector, device=blocks.device).expand_as(blocks)
        self._miss_to_errors = torch.linalg.solve_triangular(blocks, identity, upper=False)
        # A miss costs the squared length of `metric @ miss`.
        metric = importance.sqrt().view(*blocks.shape[:3], 1) * self._miss_to_errors
        diagonal = metric.square().sum(-2)
        self.metric = metric / diagonal.mean(-1).sqrt()[..., None, None]
        self.importance = diagonal.flatten(1)  # of a miss in one column alone

    def round(self, values: Tensor, steps: Tensor, first: int) -> tuple[Tensor, Tensor, Tensor]:
        """Round the sub-block from column `first`. Return codes, unrounded values and errors."""
        size, width = self._grid.vector, values.shape[1]
        feedback = self._feedback[:, first : first + width, first : first + width]
        codes, unrounded, errors = (torch.empty_like(values) for _ in range(3))
        for start in range(0, width, size):
            here, index = slice(start, start + size), (first + start) // size
            vector = values[:, here] - feedback[:, here, :start] @ errors[:, :start]
            unrounded[:, here] = vector / steps
            best, _ = self._grid.ranked(unrounded[:, here], self.metric[:, index], 1, self._fused)
            codes[:, here] = best[:, 0]
            errors[:, here] = self._miss_to_errors[:, index] @ (vector - codes[:, here] * steps)
        return codes, unrounded, errors
