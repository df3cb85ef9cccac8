"""GPTQ for a shard of experts, each under its own Hessian."""

import torch
from torch import Tensor

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.activations.routed import RoutedTokens
from gsqflow.config.recipe import Gptq, Hessian
from gsqflow.device import block_precision
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.matrices import runs_of, solve_matrices
from gsqflow.methods.gptq.solver import (
    Curvature,
    GptqResult,
    Solver,
    correct_drift,
    factor_hessian,
    flat_curvature,
    remedy,
    shrunk,
)
from gsqflow.models.experts.routing import DOWN, ExpertFunction, Stacks
from gsqflow.portions import PROFILES
from gsqflow.training.runtime import Report

# A Hessian from few tokens is mostly noise. The damping grows by this, times inputs per token.
SCARCITY_DAMPING = 0.3


def solve_stack(
    stack: Tensor,
    statistics: ExpertStatistics,
    tokens: list[int],
    weight_format: CodeFormat,
    solver: Solver,
    settings: Gptq,
) -> tuple[GptqResult, list[str | None]]:
    """Also return what was done about each singular Hessian. An idle expert rounds to nearest."""
    width, runs = stack.shape[-1], runs_of(weight_format, solver)
    together = max(1, PROFILES[stack.device.type].hessian_entries // width**2)
    results: list[GptqResult] = []
    remedies: list[str | None] = []
    for start in range(0, len(stack), together):
        curvatures: list[Curvature] = []
        targets = []
        for expert in range(start, min(start + together, len(stack))):
            own = settings.damping + SCARCITY_DAMPING * width / max(1, tokens[expert])
            hessian = shrunk(statistics.hessians[expert], settings.shrinkage)
            curvature = (
                factor_hessian(hessian, own, solver.by_importance, runs)
                if tokens[expert]
                else flat_curvature(width, stack.device)
            )
            curvatures.append(curvature)
            remedies.append(remedy(curvature, own) if tokens[expert] else None)
            drift = statistics.drifts[expert]
            targets.append(
                correct_drift(stack[expert], drift, curvature, settings.drift_correction)
            )
        results += solve_matrices(targets, curvatures, weight_format, solver)
    weight = QuantizedWeight.joined([each.weight.map(lambda part: part[None]) for each in results])
    metrics = [each.metric for each in results if each.metric is not None]
    unrounded = torch.stack([each.unrounded for each in results])
    return GptqResult(weight, unrounded, torch.stack(metrics) if metrics else None), remedies


@torch.no_grad()
def expert_statistics(
    stacks: Stacks,
    function: ExpertFunction,
    routed: RoutedTokens,
    experts: range,
    settings: Hessian,
    report: Report,
) -> tuple[dict[str, ExpertStatistics], list[int]]:
    """Return those of each stack, and the number of tokens of each expert."""
    device = stacks[DOWN].device
    statistics = {
        name: ExpertStatistics(len(experts), stack.shape[-1], device, settings.limit_outliers)
        for name, stack in stacks.items()
    }
    tokens = torch.zeros(len(experts), dtype=torch.long, device=device)
    for batch in routed.batches(range(settings.sequences), experts):
        clean: Stacks = {}
        with block_precision(device):
            drifted, dispatch = function.stack_inputs(batch.quantized, batch.dispatch, stacks)
            if routed.streams_differ:
                clean, _ = function.stack_inputs(batch.original, batch.dispatch, stacks)
        for name, sums in statistics.items():
            sums.add(drifted[name], clean.get(name), dispatch, len(batch.sequences))
        tokens += batch.dispatch.counts
        report(batch.sequences[-1] + 1, settings.sequences)
    return statistics, tokens.tolist()
