"""GPTQ for a stack of experts, each under its own Hessian."""

import torch
from torch import Tensor

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.formats.grid import QuantizedWeight
from gsqflow.formats.scale_search import Scheme
from gsqflow.methods.gptq.solver import (
    Curvature,
    GptqResult,
    Solver,
    correct_drift,
    factor_hessian,
    flat_curvature,
    gptq_together,
    remedy,
)

# Of Hessians, whose factors are held in float64.
ENTRIES_SOLVED_TOGETHER = {"cpu": 1 << 25, "cuda": 1 << 28}
# A Hessian from few tokens is mostly noise. The damping grows by this, times inputs per token.
SCARCITY_DAMPING = 0.3


def solve_stack(
    stack: Tensor,
    statistics: ExpertStatistics,
    tokens: list[int],
    scheme: Scheme,
    solver: Solver,
    damping: float,
    drift_share: float,
) -> tuple[GptqResult, list[str | None]]:
    """Also return what was done about each singular Hessian. An idle expert rounds to nearest."""
    width = stack.shape[-1]
    together = max(1, ENTRIES_SOLVED_TOGETHER[stack.device.type] // width**2)
    results: list[GptqResult] = []
    remedies: list[str | None] = []
    for start in range(0, len(stack), together):
        curvatures: list[Curvature] = []
        targets = []
        for expert in range(start, min(start + together, len(stack))):
            own = damping + SCARCITY_DAMPING * width / max(1, tokens[expert])
            curvature = (
                factor_hessian(statistics.hessians[expert], own, solver.by_importance)
                if tokens[expert]
                else flat_curvature(width, stack.device)
            )
            curvatures.append(curvature)
            remedies.append(remedy(curvature, own) if tokens[expert] else None)
            drift = statistics.drifts[expert]
            targets.append(correct_drift(stack[expert], drift, curvature, drift_share))
        results += gptq_together(targets, curvatures, scheme, solver)
    codes = torch.stack([result.weight.codes for result in results])
    scales = torch.stack([result.weight.scales for result in results])
    unrounded = torch.stack([result.unrounded for result in results])
    return GptqResult(QuantizedWeight(codes, scales), unrounded), remedies
