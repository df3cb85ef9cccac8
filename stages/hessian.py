"""Take the statistics of each distinct input of a layer's linears."""

from gsqflow.methods.gptq.calibration import joint_statistics, sequential_statistics
from gsqflow.methods.gptq.layer import LayerSolver, code_formats
from gsqflow.methods.gptq.solver import Solver
from gsqflow.planning.graph.gsq import HessianSettings
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: HessianSettings, io: JobIO) -> Metrics:
    model, layer, hessian = io.model(), settings.layer, settings.hessian
    activations = io.inputs["activations"].activations()
    with model.block(layer) as block:
        schemes = settings.schemes(io.allocation).chosen(block.linears, settings.phase)
        fixed = io.weights("earlier").parameters() | io.init_gguf.fixed(block, schemes)
        if hessian.sequential:
            formats = code_formats(model, block, schemes)
            solver = LayerSolver(block.weights, formats, Solver(settings.gptq, io.runtime.fused))
            sums = sequential_statistics(block, solver, activations, fixed, hessian, io.report)
        else:
            sums = [joint_statistics(block, schemes, activations, fixed, hessian, io.report)]
    io.save(STATISTICS, {name: t for taken in sums for name, t in taken.tensors(layer).items()})
    return {
        "shared_inputs": [names for taken in sums for names in taken.shared_inputs],
        "tokens": hessian.sequences * settings.calibration.length,
    }
