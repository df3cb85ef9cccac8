"""GPTQ for a shard of experts, each under its own Hessian."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether, correct_drift
from gsqflow.methods.gptq.solver import GptqResult, Solver, gptq_together
from gsqflow.portions import PROFILES

# A Hessian from few tokens is mostly noise. The damping grows by this, times inputs per token.
SCARCITY_DAMPING = 0.3


def solve_stack(
    stack: Tensor,
    statistics: ExpertStatistics,
    tokens: list[int],
    weight_format: CodeFormat,
    solver: Solver,
    names: Sequence[str],
) -> GptqResult:
    """Quantize one projection of the named experts. One without tokens is rounded to nearest."""
    width, together = stack.shape[-1], KeptTogether.of(weight_format)
    at_once = max(1, PROFILES[stack.device.type].hessian_entries // width**2)
    results: list[GptqResult] = []
    for start in range(0, len(stack), at_once):
        targets, inverses = [], []
        for expert in range(start, min(start + at_once, len(stack))):
            if tokens[expert]:
                damping = SCARCITY_DAMPING * width / tokens[expert]
                hessian = statistics.hessians[expert]
                inverse = solver.invert(names[expert], hessian, together, damping)
            else:
                inverse = InverseHessian.identity(width, stack.device)
            drift, fraction = statistics.drifts[expert], solver.settings.drift_correction
            targets.append(correct_drift(stack[expert], drift, inverse, fraction))
            inverses.append(inverse)
        results += gptq_together(targets, inverses, weight_format, solver)
    weights = [result.weight.map(lambda part: part[None]) for result in results]
    metrics = [result.metric for result in results if result.metric is not None]
    unrounded = torch.stack([result.unrounded for result in results])
    metric = torch.stack(metrics) if metrics else None
    return GptqResult(QuantizedWeight.joined(weights), unrounded, metric)
