"""Find each linear's initial codes and scales."""

import shutil

import torch

from gsqflow.log import logger
from gsqflow.methods.gptq.layer import LayerSolver, code_formats
from gsqflow.methods.gptq.solver import GptqResult, Solver, with_random_codes
from gsqflow.planning.graph.gsq import GptqSettings
from gsqflow.planning.graph.result_files import UNROUNDED, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.solutions import save_solutions


@torch.no_grad()
def run(settings: GptqSettings, io: JobIO) -> Metrics:
    hessian = io.inputs.get("hessian")
    if hessian and WEIGHTS in hessian.record.files:  # a sequential pass has solved them all
        for name in (WEIGHTS, UNROUNDED):
            shutil.copyfile(hessian.folder / name, io.folder / name)
        for warning in hessian.record.warnings:
            logger.warning("%s", warning)
        return {"damping": hessian.metrics["damping"]}

    model, layer, by_gptq = io.model(), settings.layer, settings.init == "gptq"
    solved: dict[str, GptqResult] = {}
    dampings: dict[str, float | None] = {}
    with model.block(layer) as block:
        schemes = settings.schemes(io.allocation).chosen(block.linears, settings.phase)
        formats = code_formats(model, block, schemes)
        by_matrix = Solver(settings.gptq, io.runtime.fused)
        scales = io.column_scales(block, schemes, settings.gptq)
        solver = LayerSolver(block.weights, formats, by_matrix, io.output_costs(layer), scales)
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
                solved[name] = result.on_host()
            io.report(len(solved), len(schemes))
        save_solutions(io, model, block, solved, scales.gains)
    return {"damping": dampings}


def statistics_of(linear: str, io: JobIO) -> dict[str, torch.Tensor]:
    """Read the statistics of one input alone."""
    file = io.inputs["hessian"].open()
    return {k: file.read(k, device=io.device) for k in file.keys if k.startswith(f"{linear}.")}
