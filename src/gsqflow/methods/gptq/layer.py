"""What the stages that find starting codes share."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gsqflow.config.recipe import K_FORMATS, Quant
from gsqflow.formats.grid import Grid, QuantizedWeight
from gsqflow.formats.k_quants import search_k_scales
from gsqflow.formats.scale_search import SEARCHES, Scheme
from gsqflow.jobs.io import JobIO
from gsqflow.methods.gptq.solver import (
    Curvature,
    GptqResult,
    Solver,
    correct_drift,
    factor_hessian,
    gptq,
    gptq_under,
    importance_of,
    remedy,
    with_random_codes,
)
from gsqflow.models.adapter import BlockModel
from gsqflow.models.block import Block
from gsqflow.seeds import derive_seed

Tensors = dict[str, Tensor]
logger = logging.getLogger("gsqflow.gptq")


def scheme_for(quant: Quant, inputs: int, dtype: torch.dtype) -> Scheme:
    dtype = torch.float16 if quant.format or quant.scale_type == "float16" else dtype
    return Scheme(Grid(quant.bits), quant.group_within(inputs), dtype, quant.scales == "signed")


def solver_for(job: JobIO) -> Solver:
    settings = job.recipe.gptq
    return Solver(SEARCHES[settings.scale_search], settings.order == "importance", job.fused)


def curvature_for(job: JobIO, names: Sequence[str], hessian: Tensor) -> Curvature:
    damping = job.recipe.gptq.damping
    curvature = factor_hessian(hessian, damping, job.recipe.gptq.order == "importance")
    if taken := remedy(curvature, damping):
        logger.warning("The Hessian of %s is singular, and was %s.", ", ".join(names), taken)
    return curvature


def corrected(
    job: JobIO, block: Block, names: Sequence[str], statistics: Tensors, curvature: Curvature
) -> Tensors:
    """Return the weights that GPTQ aims at, for linears that share an input."""
    weights, share = (
        [block.linears[name].weight for name in names],
        job.recipe.gptq.drift_correction,
    )
    drift, lag = statistics[f"{names[0]}.drift"], statistics.get(f"{names[0]}.lag")
    joint = correct_drift(torch.cat(weights), drift, curvature, share, lag)
    return dict(zip(names, joint.split(list(map(len, weights))), strict=True))


def solve_linears(
    job: JobIO,
    model: BlockModel,
    targets: Tensors,
    quants: Mapping[str, Quant],
    curvature: Curvature,
) -> dict[str, GptqResult]:
    """Rows are independent, so linears with one input and scheme share a loop over columns."""
    alike, results, solver = defaultdict(list), {}, solver_for(job)
    for name, weight in targets.items():
        dtype = model.stored_dtype(job.layer, f"{name}.weight")
        scheme = scheme_for(quants[name], weight.shape[1], dtype)
        if job.start_file:
            given = job.file_weight(name)
        elif quants[name].format in K_FORMATS:
            given = search_k_scales(
                weight, importance_of(curvature), scheme, solver.search, job.fused
            )
        else:
            alike[scheme].append(name)
            continue
        results[name] = gptq_under(weight, curvature, given, scheme.grid, job.fused)
    for scheme, names in alike.items():
        joint = gptq(torch.cat([targets[name] for name in names]), curvature, scheme, solver)
        rows = [len(targets[name]) for name in names]
        parts = (x.split(rows) for x in (joint.weight.codes, joint.weight.scales, joint.unrounded))
        for name, codes, scales, unrounded in zip(names, *parts, strict=True):
            results[name] = GptqResult(QuantizedWeight(codes.clone(), scales.clone()), unrounded)
    return results


def as_configured(job: JobIO, name: str, result: GptqResult, grid: Grid) -> GptqResult:
    """Replace the codes, if the layer is to start from random ones."""
    if job.recipe.init != "random":
        return result
    seed = derive_seed(job.config.seed, job.layer, "init", name, job.job.shard or 0)
    return with_random_codes(result, grid, seed)
