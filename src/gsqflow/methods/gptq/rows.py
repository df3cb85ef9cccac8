"""Feedback between rows: later rows make up for the errors of earlier ones.

The cost of an error in the outputs is `‖F'e‖² + Σ dᵢ·eᵢ²`, for a few directions `F`. Once some rows
have left the errors `Z = F'E` in those, the rows `R` that remain do best to move by
`-D⁻¹F_R (I + F_R' D⁻¹ F_R)⁻¹ Z`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gsqflow.activations.outputs import OutputCosts
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.solver import GptqResult

DAMPING = 0.1  # of `G`, as for a Hessian


class RowTiles:
    """Hands out one matrix's rows a tile at a time, the costliest first."""

    def __init__(self, weight: Tensor, costs: OutputCosts | None, tiles: int) -> None:
        """Without `costs`, all rows go in one tile."""
        self._weight, self._costs = weight, costs if tiles > 1 else None
        self._results: list[GptqResult] = []
        if self._costs:
            importance = (self._costs.diagonal + DAMPING) * weight.square().mean(1)
            self._tiles = importance.argsort(descending=True, stable=True).chunk(tiles)

    def targets(self) -> Iterator[Tensor]:
        """Yield each tile's rows. Its result must be `add`ed before the next is asked for."""
        if not self._costs:
            yield self._weight
            return
        directions = self._costs.directions.float()
        own = (self._costs.diagonal - directions.square().sum(1)).clamp_min(0) + DAMPING
        scaled = directions / own.unsqueeze(1)
        remaining = directions.T @ scaled
        remaining.diagonal().add_(1)
        errors = directions.new_zeros(directions.shape[1], self._weight.shape[1])
        for rows in self._tiles:
            weight, moves = self._weight[rows], torch.linalg.solve(remaining, scaled[rows].T).T
            yield weight.addmm(moves, errors, alpha=-1)
            errors.addmm_(directions[rows].T, self._results[-1].weight.dequantize() - weight)
            remaining.addmm_(directions[rows].T, scaled[rows], alpha=-1)

    def add(self, result: GptqResult) -> None:
        self._results.append(result)

    def result(self) -> GptqResult:
        """Return all tiles' results, with the rows in their own order."""
        if not self._costs:
            return self._results[0]
        places = torch.cat(self._tiles).argsort()
        weight = QuantizedWeight.joined([result.weight for result in self._results])
        unrounded = torch.cat([result.unrounded for result in self._results])[places]
        return GptqResult(weight.map(lambda part: part[places]), unrounded, self._results[0].metric)
