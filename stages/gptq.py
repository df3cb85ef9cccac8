"""Find each linear's starting codes and scales."""

import torch

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.gptq import flat_curvature
from gsqflow.quant.grid import Grid
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.starts import (
    as_configured,
    corrected,
    curvature_for,
    solve_linears,
)
from gsqflow.tensor_files import STATISTICS, UNROUNDED, WEIGHTS


@torch.no_grad()
def run(job: Context) -> Figures:
    model, by_gptq = job.model(), job.recipe.solves
    statistics = job.load("hessian", STATISTICS) if by_gptq else {}
    linears, unrounded = {}, {}
    dampings: dict[str, float | None] = {}
    with model.block(job.layer) as block:
        chosen = job.schemes(block.linears)
        shared = (
            job.record("hessian").figures["shared_inputs"] if by_gptq else [[n] for n in chosen]
        )
        for names in shared:
            if by_gptq:
                curvature = curvature_for(job, names, statistics[f"{names[0]}.hessian"])
                targets = corrected(job, block, names, statistics, curvature)
                dampings |= dict.fromkeys(names, curvature.damping)
            else:
                curvature = flat_curvature(block.linears[names[0]].in_features, job.device)
                targets = {name: block.linears[name].weight for name in names}
            for name, solved in solve_linears(job, model, targets, chosen, curvature).items():
                start = as_configured(job, name, solved, Grid(chosen[name].bits))
                linears[name], unrounded[name] = start.weight, start.unrounded.half()
            job.report(len(linears), len(chosen))
        norms = {} if job.start_file else model.stored_norms(block)  # a file keeps its own
    job.save(WEIGHTS, QuantizedBlock(linears, norms).tensors())
    job.save(UNROUNDED, unrounded)
    return {"damping": dampings}
