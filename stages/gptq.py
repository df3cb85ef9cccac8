"""Find each linear's starting codes and scales."""

import logging
from collections import defaultdict

import torch

from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.gptq import correct_drift, factorize, gptq, remedy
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
            if taken := remedy(curvature, settings["damping"]):
                logger.warning(
                    "The Hessian of %s is singular, and was %s.", ", ".join(names), taken
                )
            dampings |= dict.fromkeys(names, curvature.damping)

            # Rows are independent, so linears with one input and scheme share a loop over columns.
            alike = defaultdict(list)
            for name, scheme in job.schemes(names).items():
                dtype = model.stored_dtype(job.layer, f"{name}.weight")
                alike[Grid(scheme.bits), scheme.group_size, dtype].append(name)
            for layout, group in alike.items():
                weights = [block.linears[name].weight for name in group]
                drift, share = statistics[f"{names[0]}.drift"], settings["drift_correction"]
                target = correct_drift(torch.cat(weights), drift, curvature, share)
                result, start = gptq(target, curvature, *layout, job.fused), 0
                for name, weight in zip(group, weights, strict=True):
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
