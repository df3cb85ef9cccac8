"""GPTQ for the linears of one block."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gsqflow.config.recipe import Gptq, Quant
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.lookup import code_format
from gsqflow.formats.scale_search import SEARCHES
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.matrices import runs_of, solve_matrices
from gsqflow.methods.gptq.solver import (
    SINGLE_COLUMNS,
    Curvature,
    GptqResult,
    Runs,
    Solver,
    correct_drift,
    factor_hessian,
    flat_curvature,
    gptq,
    gptq_under,
    remedy,
    shrunk,
)
from gsqflow.models.block import Block
from gsqflow.models.block_model import BlockModel

logger = logging.getLogger("gsqflow.gptq")


def solver_for(settings: Gptq, fused: bool) -> Solver:
    return Solver(SEARCHES[settings.scale_search], settings.order == "importance", fused)


def code_formats(
    model: BlockModel, block: Block, schemes: Mapping[str, Quant]
) -> dict[str, CodeFormat]:
    """Return the format of each of these linears. Its scales may take the model's type."""
    formats = {}
    for name, scheme in schemes.items():
        dtype = model.stored_dtype(block.layer, f"{name}.weight")
        formats[name] = code_format(scheme, block.linears[name].in_features, dtype)
    return formats


@dataclass(frozen=True)
class LayerSolver:
    """Its methods take the names of linears that share an input."""

    weights: Mapping[str, Tensor]  # the original ones, by linear
    formats: Mapping[str, CodeFormat]  # of the linears to quantize
    settings: Gptq
    fused: bool = False
    given: Mapping[str, QuantizedWeight] = field(default_factory=dict)  # a file's, for its scales

    def solve(
        self, names: Sequence[str], statistics: Mapping[str, Tensor]
    ) -> tuple[dict[str, GptqResult], float | None]:
        """Also return the damping that the Hessian took."""
        results: dict[str, GptqResult] = {}
        by_runs = defaultdict(list)
        for name in names:
            by_runs[runs_of(self.formats[name], self._solver)].append(name)
        for runs, own in by_runs.items():
            curvature = self.curvature(names, statistics, runs)
            targets = self.targets(names, statistics, curvature)
            results |= self.round({name: targets[name] for name in own}, curvature)
        return results, curvature.damping

    def round_to_nearest(self, name: str) -> GptqResult:
        weight = self.weights[name]
        return self.round({name: weight}, flat_curvature(weight.shape[1], weight.device))[name]

    def curvature(
        self, names: Sequence[str], statistics: Mapping[str, Tensor], runs: Runs = SINGLE_COLUMNS
    ) -> Curvature:
        damping, by_importance = self.settings.damping, self._solver.by_importance
        hessian = shrunk(statistics[f"{names[0]}.hessian"], self.settings.shrinkage)
        curvature = factor_hessian(hessian, damping, by_importance, runs)
        if taken := remedy(curvature, damping):
            logger.warning("The Hessian of %s is singular, and was %s.", ", ".join(names), taken)
        return curvature

    def targets(
        self, names: Sequence[str], statistics: Mapping[str, Tensor], curvature: Curvature
    ) -> dict[str, Tensor]:
        """Return the weights that GPTQ aims at, which make up for some of the earlier errors."""
        weights, share = [self.weights[name] for name in names], self.settings.drift_correction
        drift, lag = statistics[f"{names[0]}.drift"], statistics.get(f"{names[0]}.lag")
        joint = correct_drift(torch.cat(weights), drift, curvature, share, lag)
        return dict(zip(names, joint.split(list(map(len, weights))), strict=True))

    def round(self, targets: Mapping[str, Tensor], curvature: Curvature) -> dict[str, GptqResult]:
        """Rows are independent, so linears of one format can share a loop over the columns."""
        alike, results, solver = defaultdict(list), {}, self._solver
        for name, weight in targets.items():
            own = self.formats[name]
            is_fitted = own.scaling_for(solver.search) is not None
            if name in self.given and not is_fitted:
                results[name] = gptq_under(weight, curvature, self.given[name], own.grid, solver)
            elif is_fitted or own.has_plain_scales:
                alike[own].append(name)
            else:
                results[name] = gptq(weight, curvature, own, solver)
        for own, names in alike.items():
            rows = torch.cat([targets[name] for name in names])
            (joint,), start = solve_matrices([rows], [curvature], own, solver), 0
            for name in names:
                results[name] = joint.rows(slice(start, start := start + len(targets[name])))
        return results

    @property
    def _solver(self) -> Solver:
        return solver_for(self.settings, self.fused)
