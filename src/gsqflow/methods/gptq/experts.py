"""GPTQ for a shard of experts, each under its own Hessian.

Unlike a block's linears, experts aim at their original weights and don't correct drift. Each sees
too few tokens: the correction would mostly fit their noise, and add more error than it repairs.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.activations.routed import RoutedTokens
from gsqflow.activations.shares import relative_sizes
from gsqflow.config.recipe import Gptq, Hessian
from gsqflow.device import block_precision, matmul_type
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import InverseHessian, KeptTogether
from gsqflow.methods.gptq.solver import GptqResult, Solver, gptq_together
from gsqflow.models.experts.routing import ExpertFunction, Stacks, first_stack
from gsqflow.portions import PROFILES
from gsqflow.training.runtime import Report

# A Hessian from few tokens is mostly noise. The damping grows by this, times inputs per token.
SCARCITY_DAMPING = 0.3


@torch.no_grad()
def expert_hessians(
    stacks: Stacks,
    function: ExpertFunction,
    routed: RoutedTokens,
    experts: range,
    settings: Hessian,
    gptq: Gptq,
    report: Report,
) -> tuple[Stacks, list[int]]:
    """Return the Hessians of each stack, and the number of tokens of each expert."""
    first = first_stack(stacks)  # the only one that is multiplied with here
    device, weighted = stacks[first].device, settings.weighted
    statistics = {
        name: ExpertStatistics(len(experts), stack.shape[-1], device, weighted, gptq.shrinkage)
        for name, stack in stacks.items()
    }
    cast = {first: stacks[first].to(matmul_type(device))}
    tokens = torch.zeros(len(experts), dtype=torch.long, device=device)
    for batch in routed.batches(range(settings.sequences), experts, with_original=False):
        with block_precision(device):
            inputs, dispatch = function.stack_inputs(batch.quantized, batch.dispatch, cast)
        # An attention sink that only passes through has a large share, but experts hardly move it.
        shares = batch.shares / relative_sizes(batch.power.sqrt().view(-1, 1))
        for name, sums in statistics.items():
            sums.add(inputs[name], dispatch, shares[dispatch.rows])
        tokens += batch.dispatch.counts
        report(batch.sequences[-1] + 1, settings.sequences)
    return {name: sums.hessians for name, sums in statistics.items()}, tokens.tolist()


def solve_stack(
    stack: Tensor,
    hessians: Tensor,
    tokens: list[int],
    weight_format: CodeFormat,
    solver: Solver,
    names: Sequence[str],
) -> GptqResult:
    """Quantize one projection of the named experts. One without tokens is rounded to nearest."""
    width, together = stack.shape[-1], KeptTogether.of(weight_format)

    def inverse_of(expert: int) -> InverseHessian:
        if not tokens[expert]:
            return InverseHessian.identity(width, stack.device)
        damping = SCARCITY_DAMPING * width / tokens[expert]
        return solver.invert(names[expert], hessians[expert], together, damping)

    at_once = max(1, PROFILES[stack.device.type].hessian_entries // width**2)
    results: list[GptqResult] = []
    for start in range(0, len(stack), at_once):
        experts = range(start, min(start + at_once, len(stack)))
        inverses = [inverse_of(expert) for expert in experts]
        results += gptq_together([stack[n] for n in experts], inverses, weight_format, solver)
    weights = [result.weight.map(lambda part: part[None]) for result in results]
    metrics = [result.metric for result in results if result.metric is not None]
    unrounded = torch.stack([result.unrounded for result in results])
    metric = torch.stack(metrics) if metrics else None
    return GptqResult(QuantizedWeight.joined(weights), unrounded, metric)
