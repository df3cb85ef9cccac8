"""Take a shard's Hessians from its experts' own tokens, and find their initial codes and scales.

The Hessians are not kept: for a large mixture they would be several times the size of the model.
"""

import torch

from gsqflow.activations.statistics import is_finite
from gsqflow.errors import GsqflowError
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import code_format
from gsqflow.log import logger
from gsqflow.methods.gptq.experts import expert_hessians, solve_stack
from gsqflow.methods.gptq.solver import Solver, with_random_codes
from gsqflow.planning.graph.experts import ExpertGptqSettings
from gsqflow.planning.graph.result_files import UNROUNDED, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: ExpertGptqSettings, io: JobIO) -> Metrics:
    layer, numbers = settings.layer, range(*settings.experts)
    experts = io.model().experts(layer)
    assert experts
    stacks, routed = (
        experts.read_finite(numbers, f"Layer {layer}"),
        io.inputs["routed"].routed(io.shares()),
    )
    function = experts.function(numbers)
    hessians, tokens = expert_hessians(
        stacks, function, routed, numbers, settings.hessian, settings.gptq, io.report
    )
    if idle := [number for number, count in zip(numbers, tokens, strict=True) if not count]:
        logger.warning(
            "These experts got no tokens, and are rounded to nearest: %s.", str(idle)[1:-1]
        )
    # Every other start rounds to nearest, as an expert without tokens does.
    counted = tokens if settings.init == "gptq" else [0] * len(tokens)

    linears, solver = {}, Solver(settings.gptq, io.runtime.fused)
    unrounded: dict[str, torch.Tensor] = {}
    schemes = settings.schemes(io.allocation)
    for name, stack in stacks.items():
        if not is_finite(hessians[name]):
            raise GsqflowError(
                f"The Hessian of layer {layer}'s experts' {name} holds NaN or infinite values."
            )
        scheme = schemes.of_projection(experts.local_name, name)
        stored_as = code_format(scheme, stack.shape[-1], experts.dtype)
        names = [f"expert {number}'s {name}" for number in numbers]
        result = solve_stack(stack, hessians.pop(name), counted, stored_as, solver, names)
        if settings.init == "random":
            seed = derive_seed(settings.calibration.seed, layer, "init", name, settings.shard)
            result = with_random_codes(result, stored_as.grid, seed)
        linears[name] = result.weight
        unrounded |= result.unrounded_tensors(name)
    io.save(WEIGHTS, QuantizedBlock(linears, {}).tensors())
    io.save(UNROUNDED, unrounded)
    return {"tokens": tokens}
