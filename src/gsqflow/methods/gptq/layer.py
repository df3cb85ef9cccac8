"""GPTQ for the linears of one block."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import torch
from torch import Tensor

from gsqflow.config.recipe import Quant
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.lookup import code_format
from gsqflow.methods.gptq.inverse_hessian import (
    InverseHessian,
    KeptTogether,
    correct_drift,
    pull_of,
)
from gsqflow.methods.gptq.rows import RowTiles
from gsqflow.methods.gptq.solver import GptqResult, Solver, gptq
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel
from gsqflow.models.column_scales import ColumnScales


def code_formats(
    model: BlockModel, block: Block, schemes: Mapping[str, Quant]
) -> dict[str, CodeFormat]:
    """Return the format of each of these linears. Scales may take the model's type."""
    formats = {}
    for name, scheme in schemes.items():
        dtype = model.stored_dtype(block.layer, f"{name}.weight")
        formats[name] = code_format(scheme, block.linears[name].in_features, dtype)
    return formats


@dataclass(frozen=True)
class LayerSolver:
    """GPTQ for a block's linears. `names` are always those of linears that share an input."""

    weights: Mapping[str, Tensor]  # the original ones, by linear
    formats: Mapping[str, CodeFormat]  # of the linears to quantize
    solver: Solver
    output_costs: Mapping[str, Tensor] = field(default_factory=dict)  # of some linears
    scales: ColumnScales = field(default_factory=ColumnScales)  # which the results have folded in

    def solve(
        self, names: Sequence[str], statistics: dict[str, Tensor]
    ) -> tuple[dict[str, GptqResult], float | None]:
        """Return each linear's result, and the damping that the Hessian took.

        `statistics` is emptied, so that each matrix is freed as soon as it has served.
        """
        by_order = defaultdict(list)  # each order of columns has a Cholesky factor of its own
        for name in names:
            by_order[KeptTogether.of(self.formats[name])].append(name)
        if (columns := self.scales.columns.get(names[0])) is not None:
            _rescale(statistics, columns)
        hessian = statistics.pop(f"{names[0]}.hessian")
        inverse, targets = self.targets(names, hessian, statistics, next(iter(by_order)))
        results: dict[str, GptqResult] = {}
        for number, (together, alike) in enumerate(by_order.items(), 1):
            if number > 1:
                inverse = self.solver.invert(", ".join(names), hessian, together)
            if number == len(by_order):
                del hessian
            results |= self.round({name: targets.pop(name) for name in alike}, inverse)
        return results, inverse.damping

    def round_to_nearest(self, name: str) -> GptqResult:
        weight = self.weights[name]
        identity = InverseHessian.identity(weight.shape[1], weight.device)
        return gptq(weight, identity, self.formats[name], self.solver)

    def targets(
        self,
        names: Sequence[str],
        hessian: Tensor,
        statistics: dict[str, Tensor],
        together: KeptTogether,
    ) -> tuple[InverseHessian, dict[str, Tensor]]:
        """Return the inverse, and the weights to aim at, which make up for some earlier errors.

        The drift and the lag are taken out of `statistics`.
        """
        weights = [self.scales.scaled(name, self.weights[name]) for name in names]
        joint, counts = torch.cat(weights) if len(names) > 1 else weights[0], [*map(len, weights)]
        del weights
        fraction = self.solver.settings.drift_correction
        drift, lag = statistics.pop(f"{names[0]}.drift"), statistics.pop(f"{names[0]}.lag", None)
        pull = pull_of(joint, drift, lag) if fraction else []
        del drift, lag
        inverse = self.solver.invert(", ".join(names), hessian, together)
        joint = correct_drift(joint, pull, inverse, fraction)
        return inverse, dict(zip(names, joint.split(counts), strict=True))

    def round(
        self, targets: Mapping[str, Tensor], inverse: InverseHessian
    ) -> dict[str, GptqResult]:
        """Run GPTQ a tile of rows at a time. Linears of one format share a loop over columns."""
        count = self.solver.settings.row_tiles
        tiles = {name: RowTiles(rows, self._costs(name), count) for name, rows in targets.items()}
        for turn in zip_longest(*(linear.targets() for linear in tiles.values())):
            by_format: dict[CodeFormat, dict[str, Tensor]] = defaultdict(dict)
            for name, rows in zip(tiles, turn, strict=True):
                if rows is not None:
                    by_format[self.formats[name]][name] = rows
            for weight_format, alike in by_format.items():
                first, *others = alike.values()
                stacked = torch.cat([first, *others]) if others else first
                joint, start = gptq(stacked, inverse, weight_format, self.solver), 0
                del stacked
                for name, rows in alike.items():
                    tiles[name].add(joint.rows(slice(start, start + len(rows))))
                    start += len(rows)
        return {name: linear.result() for name, linear in tiles.items()}

    def _costs(self, name: str) -> Tensor | None:
        costs, rows = self.output_costs.get(name), self.scales.rows.get(name)
        if costs is None or rows is None:
            return costs
        by_band = rows.view(len(costs), 1, -1)
        return costs / by_band / by_band.mT


def _rescale(statistics: Mapping[str, Tensor], columns: Tensor) -> None:
    """Turn one input's statistics, in place, into those of that input over its columns' scales."""
    for name, matrix in statistics.items():
        matrix.div_(columns)
        if not name.endswith(".lag"):  # whose rows are the linear's outputs
            matrix.div_(columns.unsqueeze(1))
