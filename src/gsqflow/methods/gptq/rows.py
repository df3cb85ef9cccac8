"""Feedback between rows: later rows make up for the errors of earlier ones.

An error `e` in the outputs costs `e·G·e`. Once the rows `D` are done, with the errors `E`, the rows
`R` that remain do best to move by `-G_RR⁻¹ G_RD E`. Each band of `G` is a problem of its own.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from gsqflow.activations.outputs import sorted_bands
from gsqflow.methods.gptq.solver import GptqResult


class RowTiles:
    """Hands out one matrix's rows a tile at a time: some of each band, the costliest first."""

    def __init__(self, weight: Tensor, costs: Tensor | None, tiles: int) -> None:
        """Without `costs`, all rows go in one tile."""
        self._weight, self._costs = weight, None
        self._results: list[GptqResult] = []
        if costs is not None and tiles > 1:
            bands, size, _ = costs.shape
            importance = costs.diagonal(dim1=1, dim2=2) * weight.square().mean(1).view(bands, size)
            order = importance.argsort(descending=True, stable=True)
            self._costs = sorted_bands(costs, order)
            firsts = size * torch.arange(bands, device=order.device).unsqueeze(1)
            self._tiles = (firsts + order).chunk(tiles, 1)

    def targets(self) -> Iterator[Tensor]:
        """Yield each tile's rows. Its result must be `add`ed before the next is asked for."""
        if (costs := self._costs) is None:
            yield self._weight
            return
        errors, done = self._weight.new_empty(*costs.shape[:2], self._weight.shape[1]), 0
        for rows in self._tiles:
            weight, count = self._weight[rows], rows.shape[1]
            moves = torch.linalg.solve(costs[:, done:, done:], costs[:, done:, :done])[:, :count]
            yield (weight - moves @ errors[:, :done]).flatten(0, 1)
            rounded = self._results[-1].weight.dequantize()
            errors[:, done : done + count] = rounded.view_as(weight) - weight
            done += count

    def add(self, result: GptqResult) -> None:
        self._results.append(result)

    def result(self) -> GptqResult:
        """Return all tiles' results, with the rows in their own order."""
        if self._costs is None:
            return self._results[0]
        places = torch.cat([rows.flatten() for rows in self._tiles]).argsort()
        tiled = GptqResult.joined(self._results)
        weight = tiled.weight.map(lambda part: part[places])
        return GptqResult(weight, tiled.unrounded[places], tiled.metric)
