"""Find each linear's initial codes and scales."""

import torch

from gsqflow.formats.block import QuantizedBlock
from gsqflow.methods.gptq.layer import LayerSolver, code_formats
from gsqflow.methods.gptq.solver import Solver, with_random_codes
from gsqflow.planning.graph.gsq import GptqSettings
from gsqflow.planning.graph.result_files import UNROUNDED, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: GptqSettings, io: JobIO) -> Metrics:
    model, layer, by_gptq = io.model(), settings.layer, settings.init == "gptq"
    linears = {}
    unrounded: dict[str, torch.Tensor] = {}
    dampings: dict[str, float | None] = {}
    with model.block(layer) as block:
        schemes = settings.schemes(io.allocation).chosen(block.linears, settings.phase)
        formats = code_formats(model, block, schemes)
        solver = LayerSolver(block.weights, formats, Solver(settings.gptq, io.runtime.fused))
        shared = (
            io.inputs["hessian"].metrics["shared_inputs"] if by_gptq else [[n] for n in schemes]
        )
        for names in shared:
            if by_gptq:
                results, damping = solver.solve(names, statistics_of(names[0], io))
                dampings |= dict.fromkeys(names, damping)
            else:
                results = {name: solver.round_to_nearest(name) for name in names}
            for name, result in results.items():
                if settings.init == "random":
                    seed = derive_seed(settings.calibration.seed, layer, "init", name, 0)
                    result = with_random_codes(result, formats[name].grid, seed)
                linears[name] = result.weight
                unrounded |= result.unrounded_tensors(name)
            io.report(len(linears), len(schemes))
        norms = {} if io.init_gguf.file else model.stored_norms(block)  # a file keeps its own
    io.save(WEIGHTS, QuantizedBlock(linears, norms).tensors())
    io.save(UNROUNDED, unrounded)
    return {"damping": dampings}


def statistics_of(linear: str, io: JobIO) -> dict[str, torch.Tensor]:
    """Read the statistics of one input alone."""
    file = io.inputs["hessian"].open()
    return {k: file.read(k, device=io.device) for k in file.keys if k.startswith(f"{linear}.")}
