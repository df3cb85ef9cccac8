"""Find each linear's starting codes and scales."""

import logging

import torch

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.gptq import correct_drift, factorize, gptq
from gsqflow.quant.grid import Grid, QuantizedWeight
from gsqflow.runner.context import Context, Figures
from gsqflow.tensor_files import STATISTICS, UNROUNDED, WEIGHTS

logger = logging.getLogger("gsqflow.gptq")


@torch.no_grad()
def run(job: Context) -> Figures:
    settings, model = job.settings, job.model()
    statistics = job.load("hessian", STATISTICS)
    linears, unrounded = {}, {}
    dampings: dict[str, float | None] = {}
    with model.block(job.layer) as block:
        for names in job.record("hessian").figures["shared_inputs"]:
            curvature = factorize(statistics[f"{names[0]}.hessian"], settings["damping"])
            if curvature.damping != settings["damping"]:
                remedy = f"damped by {curvature.damping}" if curvature.damping else "not used"
                logger.warning(
                    "The Hessian of %s is singular, and was %s.", ", ".join(names), remedy
                )
            dampings |= dict.fromkeys(names, curvature.damping)

            # Rows are independent, so linears that share an input share one loop over columns.
            weights = [block.linears[name].weight for name in names]
            drift = statistics[f"{names[0]}.drift"]
            target = correct_drift(
                torch.cat(weights), drift, curvature, settings["drift_correction"]
            )
            dtype = model.stored_dtype(job.layer, f"{names[0]}.weight")
            result = gptq(target, curvature, Grid(settings["bits"]), settings["group_size"], dtype)
            start = 0
            for name, weight in zip(names, weights, strict=True):
                rows = slice(start, start := start + len(weight))
                codes, scales = result.weight.codes[rows], result.weight.scales[rows]
                linears[name] = QuantizedWeight(codes.clone(), scales.clone())
                unrounded[name] = result.unrounded[rows].half()
            job.report(len(linears), len(block.linears))
        norms = {
            name: norm.to(model.stored_dtype(job.layer, name)) for name, norm in block.norms.items()
        }
    job.save(WEIGHTS, QuantizedBlock(linears, norms).tensors())
    job.save(UNROUNDED, unrounded)
    return {"damping": dampings}
