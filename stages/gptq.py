"""Find each linear's starting codes and scales."""

import torch

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.gptq import correct_drift, flat_curvature
from gsqflow.runner.context import Context, Figures
from gsqflow.runner.starts import (
    as_configured,
    curvature_for,
    scheme_for,
    solve_linears,
    solver_for,
)
from gsqflow.tensor_files import STATISTICS, UNROUNDED, WEIGHTS


@torch.no_grad()
def run(job: Context) -> Figures:
    model, by_gptq = job.model(), job.recipe.init == "gptq"
    statistics = job.load("hessian", STATISTICS) if by_gptq else {}
    linears, unrounded = {}, {}
    dampings: dict[str, float | None] = {}
    with model.block(job.layer) as block:
        chosen = job.schemes(block.linears)
        shared = (
            job.record("hessian").figures["shared_inputs"] if by_gptq else [[n] for n in chosen]
        )
        for names in shared:
            targets = {name: block.linears[name].weight for name in names}
            width = block.linears[names[0]].in_features
            if by_gptq:
                curvature = curvature_for(job, names, statistics[f"{names[0]}.hessian"])
                drift, share = statistics[f"{names[0]}.drift"], job.recipe.gptq.drift_correction
                joint = correct_drift(torch.cat(list(targets.values())), drift, curvature, share)
                targets = dict(
                    zip(names, joint.split([len(w) for w in targets.values()]), strict=True)
                )
                dampings |= dict.fromkeys(names, curvature.damping)
            else:
                curvature = flat_curvature(width, job.device)
            schemes = {
                name: scheme_for(
                    chosen[name], width, model.stored_dtype(job.layer, f"{name}.weight")
                )
                for name in names
            }
            for name, solved in solve_linears(targets, schemes, curvature, solver_for(job)).items():
                start = as_configured(job, name, solved, schemes[name].grid)
                linears[name], unrounded[name] = start.weight, start.unrounded.half()
            job.report(len(linears), len(chosen))
        norms = {
            name: norm.to(model.stored_dtype(job.layer, name)) for name, norm in block.norms.items()
        }
    job.save(WEIGHTS, QuantizedBlock(linears, norms).tensors())
    job.save(UNROUNDED, unrounded)
    return {"damping": dampings}
