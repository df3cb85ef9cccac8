"""GPTQ for the linears of one block."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.config.recipe import Quant
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.lookup import code_format
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether, correct_drift
from gsqflow.methods.gptq.solver import GptqResult, Solver, gptq
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel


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

    def solve(
        self, names: Sequence[str], statistics: Mapping[str, Tensor]
    ) -> tuple[dict[str, GptqResult], float | None]:
        """Return each linear's result, and the damping that the Hessian took."""
        hessian = statistics[f"{names[0]}.hessian"]
        results: dict[str, GptqResult] = {}
        targets: dict[str, Tensor] = {}
        by_order = defaultdict(list)  # each order of columns has a Cholesky factor of its own
        for name in names:
            by_order[KeptTogether.of(self.formats[name])].append(name)
        for together, alike in by_order.items():
            inverse = self.solver.invert(", ".join(names), hessian, together)
            targets = targets or self.targets(names, statistics, inverse)  # alike in any order
            results |= self.round({name: targets[name] for name in alike}, inverse)
        return results, inverse.damping

    def round_to_nearest(self, name: str) -> GptqResult:
        weight = self.weights[name]
        identity = InverseHessian.identity(weight.shape[1], weight.device)
        return gptq(weight, identity, self.formats[name], self.solver)

    def targets(
        self, names: Sequence[str], statistics: Mapping[str, Tensor], inverse: InverseHessian
    ) -> dict[str, Tensor]:
        """Return the weights that GPTQ aims at, which make up for some of the earlier errors."""
        weights = [self.weights[name] for name in names]
        fraction = self.solver.settings.drift_correction
        drift, lag = statistics[f"{names[0]}.drift"], statistics.get(f"{names[0]}.lag")
        joint = correct_drift(torch.cat(weights), drift, inverse, fraction, lag)
        return dict(zip(names, joint.split(list(map(len, weights))), strict=True))

    def round(
        self, targets: Mapping[str, Tensor], inverse: InverseHessian
    ) -> dict[str, GptqResult]:
        """Run GPTQ. Rows are independent, so linears of one format share a loop over columns."""
        by_format, results = defaultdict(list), {}
        for name in targets:
            by_format[self.formats[name]].append(name)
        for weight_format, names in by_format.items():
            rows = torch.cat([targets[name] for name in names])
            joint, start = gptq(rows, inverse, weight_format, self.solver), 0
            for name in names:
                stop = start + len(targets[name])
                results[name], start = joint.rows(slice(start, stop)), stop
        return results
