"""The quantized GGUF file that a run refines."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.formats.weight import QuantizedWeight
from gsqflow.gguf.checkpoint import GgufCheckpoint
from gsqflow.models.block import Block, Parameters
from gsqflow.models.column_scales import ColumnScales

FITTING_ROUNDS = 3


@dataclass(frozen=True)
class InitGguf:
    """The weights of the file. Without a file, there are none."""

    file: GgufCheckpoint | None

    def weights(self, layer: int, linears: Iterable[str]) -> dict[str, QuantizedWeight]:
        """Return the file's own codes and scales."""
        if not self.file:
            return {}
        prefix, device = self.file.original.prefix(layer), self.file.original.device
        return {n: self.file.read_quantized(f"{prefix}{n}.weight", device) for n in linears}

    def column_scales(self, block: Block, linears: Iterable[str]) -> ColumnScales:
        """Return those that the file was made under. One with the model's own norms has none."""
        if not self.file:
            return ColumnScales()
        prefix, device = self.file.original.prefix(block.layer), self.file.original.device
        theirs = {name: self.file.read(prefix + name, device=device) for name in block.norms}
        if all(torch.equal(theirs[name], gains) for name, gains in block.norms.items()):
            return ColumnScales()
        rows, columns = {}, {}
        for name in linears:
            stored = self.file.read(f"{prefix}{name}.weight", device=device)
            rows[name], columns[name] = _factors(block.weights[name], stored)
        return ColumnScales(columns, rows)

    def fixed(self, block: Block, refined: Iterable[str]) -> Parameters:
        """Return the block's parameters that stay as the file has them."""
        if not self.file:
            return {}
        prefix, device = self.file.original.prefix(block.layer), self.file.original.device
        trained = {f"{name}.weight" for name in refined}
        names = (name for name, _ in block.module.named_parameters() if name not in trained)
        return {name: self.file.read(prefix + name, device=device) for name in names}


def _factors(weight: Tensor, stored: Tensor) -> tuple[Tensor, Tensor]:
    """Fit the factors of the rows and of the columns that bring `weight` nearest to `stored`."""
    products, squares, columns = weight * stored, weight.square(), torch.ones_like(weight[0])
    for _ in range(FITTING_ROUNDS):
        rows = (products @ columns / (squares @ columns.square())).nan_to_num(1)
        columns = (rows @ products / (rows.square() @ squares)).nan_to_num(1)
    # Rounding shrinks all weights a little, and may have emptied a column.
    rows, columns = (each.clamp_min(each.median() / 16) for each in (rows, columns))
    return rows / rows.log().mean().exp(), columns / columns.log().mean().exp()
