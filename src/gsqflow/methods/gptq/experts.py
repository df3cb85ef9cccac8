"""GPTQ for a shard of experts, each under its own Hessian."""

from functools import partial

import torch
from torch import Tensor

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.activations.routed import RoutedTokens
from gsqflow.config.recipe import Hessian
from gsqflow.device import block_precision
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.weight import QuantizedWeight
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
from gsqflow.models.routing import GATE_UP, Activation, Stacks, stack_inputs
from gsqflow.training.runtime import Report

# Of Hessians, whose factors are held in float64.
ENTRIES_SOLVED_TOGETHER = {"cpu": 1 << 25, "cuda": 1 << 28}
# A Hessian from few tokens is mostly noise. The damping grows by this, times inputs per token.
SCARCITY_DAMPING = 0.3


def solve_stack(
    stack: Tensor,
    statistics: ExpertStatistics,
    tokens: list[int],
    weight_format: CodeFormat,
    solver: Solver,
    damping: float,
    drift_share: float,
) -> tuple[GptqResult, list[str | None]]:
    """Also return what was done about each singular Hessian. An idle expert rounds to nearest."""
    width, vector = stack.shape[-1], weight_format.grid.vector
    together = max(1, ENTRIES_SOLVED_TOGETHER[stack.device.type] // width**2)
    results: list[GptqResult] = []
    remedies: list[str | None] = []
    for start in range(0, len(stack), together):
        curvatures: list[Curvature] = []
        targets = []
        for expert in range(start, min(start + together, len(stack))):
            own = damping + SCARCITY_DAMPING * width / max(1, tokens[expert])
            curvature = (
                factor_hessian(statistics.hessians[expert], own, solver.by_importance, vector)
                if tokens[expert]
                else flat_curvature(width, stack.device)
            )
            curvatures.append(curvature)
            remedies.append(remedy(curvature, own) if tokens[expert] else None)
            drift = statistics.drifts[expert]
            targets.append(correct_drift(stack[expert], drift, curvature, drift_share))
        results += gptq_together(targets, curvatures, weight_format, solver)
    codes = torch.stack([result.weight.codes for result in results])
    scales = torch.stack([result.weight.scales for result in results])
    unrounded = torch.stack([result.unrounded for result in results])
    return GptqResult(QuantizedWeight(codes, scales), unrounded), remedies


@torch.no_grad()
def expert_statistics(
    stacks: Stacks,
    activate: Activation,
    routed: RoutedTokens,
    experts: range,
    settings: Hessian,
    report: Report,
) -> tuple[dict[str, ExpertStatistics], list[int]]:
    """Return those of each stack, and the number of tokens of each expert."""
    device = stacks[GATE_UP].device
    statistics = {
        name: ExpertStatistics(len(experts), stack.shape[-1], device, settings.limit_outliers)
        for name, stack in stacks.items()
    }
    tokens = torch.zeros(len(experts), dtype=torch.long, device=device)
    for batch in routed.batches(range(settings.sequences), experts):
        inputs = partial(
            stack_inputs, dispatch=batch.dispatch, gate_up=stacks[GATE_UP], activate=activate
        )
        with block_precision(device):
            drifted = inputs(batch.quantized)
            clean = inputs(batch.original) if routed.streams_differ else {}
        for name, sums in statistics.items():
            sums.add(drifted[name], clean.get(name), batch.dispatch, len(batch.sequences))
        tokens += batch.dispatch.counts
        report(batch.sequences[-1] + 1, settings.sequences)
    return statistics, tokens.tolist()
