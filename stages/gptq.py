"""Find each linear's starting codes and scales."""

import torch

from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import Grid
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.gptq.layer import (
    as_configured,
    corrected,
    curvature_for,
    solve_linears,
)
from gsqflow.methods.gptq.solver import flat_curvature
from gsqflow.tensor_files import STATISTICS, UNROUNDED, WEIGHTS


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    model, by_gptq = job.model(), job.recipe.solves
    statistics = job.load("hessian", STATISTICS) if by_gptq else {}
    linears, unrounded = {}, {}
    dampings: dict[str, float | None] = {}
    with model.block(job.layer) as block:
        chosen = job.schemes(block.linears)
        shared = (
            job.record("hessian").metrics["shared_inputs"] if by_gptq else [[n] for n in chosen]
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
