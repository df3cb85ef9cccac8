"""Take a shard's Hessians from its experts' own tokens, and find their starting codes and scales.

The Hessians are not kept: for a large mixture they would be several times the size of the model.
"""

import logging
from functools import partial

import torch

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.formats.block import QuantizedBlock
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.gptq.experts import solve_stack
from gsqflow.methods.gptq.layer import as_configured, scheme_for, solver_for
from gsqflow.models.experts import Experts
from gsqflow.models.routing import GATE_UP, Stacks, stack_inputs
from gsqflow.tensor_files import UNROUNDED, WEIGHTS

logger = logging.getLogger("gsqflow.gptq")


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    settings, numbers, experts = job.recipe.gptq, job.job.experts, job.experts()
    quant = job.schemes([experts.local_name])[experts.local_name]
    stacks = experts.read_finite(numbers, f"Layer {job.layer}")
    statistics, tokens = take_statistics(job, experts, stacks)
    if idle := [number for number, count in zip(numbers, tokens, strict=True) if not count]:
        logger.warning(
            "These experts got no tokens, and are rounded to nearest: %s.", str(idle)[1:-1]
        )

    linears, unrounded = {}, {}
    for name, stack in stacks.items():
        own = statistics.pop(name)
        if not (own.hessians.isfinite().all() and own.drifts.isfinite().all()):
            raise GsqflowError(
                f"The Hessian of layer {job.layer}'s experts' {name} holds NaN or infinite values."
            )
        scheme = scheme_for(quant, stack.shape[-1], experts.dtype)
        # An expert without tokens is rounded to nearest.
        counted = tokens if job.recipe.init == "gptq" else [0] * len(tokens)
        result, remedies = solve_stack(
            stack,
            own,
            counted,
            scheme,
            solver_for(job),
            settings.damping,
            settings.drift_correction,
        )
        result = as_configured(job, name, result, scheme.grid)
        linears[name], unrounded[name] = result.weight, result.unrounded.half()
        for number, remedy in zip(numbers, remedies, strict=True):
            if remedy:
                logger.warning(
                    "The Hessian of expert %d's %s is singular, and was %s.", number, name, remedy
                )
    job.save(WEIGHTS, QuantizedBlock(linears, {}).tensors())
    job.save(UNROUNDED, unrounded)
    return {"tokens": tokens}


def take_statistics(
    job: JobIO, experts: Experts, stacks: Stacks
) -> tuple[dict[str, ExpertStatistics], list[int]]:
    numbers, routed, count = job.job.experts, job.routed(), job.settings["sequences"]
    statistics = {
        name: ExpertStatistics(
            len(numbers), stack.shape[-1], job.device, job.recipe.hessian.limit_outliers
        )
        for name, stack in stacks.items()
    }
    tokens = torch.zeros(len(numbers), dtype=torch.long, device=job.device)
    for batch in routed.batches(range(count), numbers):
        inputs = partial(
            stack_inputs,
            dispatch=batch.dispatch,
            gate_up=stacks[GATE_UP],
            activate=experts.activate,
        )
        with block_precision(job.device):
            drifted = inputs(batch.quantized)
            clean = inputs(batch.original) if routed.streams_differ else {}
        for name, sums in statistics.items():
            sums.add(drifted[name], clean.get(name), batch.dispatch, len(batch.sequences))
        tokens += batch.dispatch.counts
        job.report(batch.sequences[-1] + 1, count)
    return statistics, tokens.tolist()
