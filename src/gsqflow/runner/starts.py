"""What the stages that find starting codes share."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gsqflow.config.recipe import Quant
from gsqflow.quant.gptq import (
    Curvature,
    GptqResult,
    Solver,
    factorize,
    gptq,
    remedy,
    with_random_codes,
)
from gsqflow.quant.grid import Grid, QuantizedWeight
from gsqflow.quant.scales import SEARCHES, Scheme
from gsqflow.runner.context import Context
from gsqflow.seeds import derive_seed

logger = logging.getLogger("gsqflow.gptq")


def scheme_for(quant: Quant, inputs: int, dtype: torch.dtype) -> Scheme:
    return Scheme(Grid(quant.bits), quant.group_within(inputs), dtype, quant.scales == "signed")


def solver_for(job: Context) -> Solver:
    settings = job.recipe.gptq
    return Solver(SEARCHES[settings.scale_search], settings.order == "importance", job.fused)


def curvature_for(job: Context, names: Sequence[str], hessian: Tensor) -> Curvature:
    damping = job.recipe.gptq.damping
    curvature = factorize(hessian, damping, job.recipe.gptq.order == "importance")
    if taken := remedy(curvature, damping):
        logger.warning("The Hessian of %s is singular, and was %s.", ", ".join(names), taken)
    return curvature


def solve_linears(
    targets: Mapping[str, Tensor],
    schemes: Mapping[str, Scheme],
    curvature: Curvature,
    solver: Solver,
) -> dict[str, GptqResult]:
    """Rows are independent, so linears with one input and scheme share a loop over columns."""
    alike = defaultdict(list)
    for name, scheme in schemes.items():
        alike[scheme].append(name)
    results = {}
    for scheme, names in alike.items():
        joint = gptq(torch.cat([targets[name] for name in names]), curvature, scheme, solver)
        rows = [len(targets[name]) for name in names]
        parts = (x.split(rows) for x in (joint.weight.codes, joint.weight.scales, joint.unrounded))
        for name, codes, scales, unrounded in zip(names, *parts, strict=True):
            results[name] = GptqResult(QuantizedWeight(codes.clone(), scales.clone()), unrounded)
    return results


def as_configured(job: Context, name: str, result: GptqResult, grid: Grid) -> GptqResult:
    """Replace the codes, if the layer is to start from random ones."""
    if job.recipe.init != "random":
        return result
    seed = derive_seed(job.config.seed, job.layer, "init", name, job.job.shard or 0)
    return with_random_codes(result, grid, seed)
