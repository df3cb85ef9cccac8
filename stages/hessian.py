"""Take the statistics of each distinct input of a layer's linears.

A sequential pass solves each linear on its way, so its result also holds what `gptq` then stores.
"""

from contextlib import closing

import torch
from torch import Tensor

from gsqflow.config.groups import ATTENTION
from gsqflow.methods.gptq.calibration import LockStep, joint_statistics
from gsqflow.methods.gptq.layer import LayerSolver, code_formats
from gsqflow.methods.gptq.solver import GptqResult, Solver
from gsqflow.models.block import Block, Parameters
from gsqflow.models.block_model import BlockModel
from gsqflow.planning.graph.gsq import HessianSettings
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.stage_io.solutions import save_solutions


@torch.no_grad()
def run(settings: HessianSettings, io: JobIO) -> Metrics:
    model, layer, hessian = io.model(), settings.layer, settings.hessian
    tokens = {"tokens": hessian.sequences * settings.calibration.length}
    with model.block(layer) as block:
        schemes = settings.schemes(io.allocation).chosen(block.linears, settings.phase)
        fixed = io.weights("earlier").parameters() | io.init_gguf.fixed(block, schemes)
        if hessian.sequential:
            formats = code_formats(model, block, schemes)
            by_matrix = Solver(settings.gptq, io.runtime.fused)
            scales = io.column_scales(block, schemes, settings.gptq)
            solver = LayerSolver(block.weights, formats, by_matrix, io.output_costs(layer), scales)
            return solve_in_turn(settings, io, model, block, solver, fixed) | tokens
        activations = io.inputs["activations"].activations()
        sums = joint_statistics(block, schemes, activations, fixed, hessian, io.shares(), io.report)
    io.save(STATISTICS, sums.tensors(layer))
    return {"shared_inputs": sums.shared_inputs} | tokens


def solve_in_turn(
    settings: HessianSettings,
    io: JobIO,
    model: BlockModel,
    block: Block,
    solver: LayerSolver,
    fixed: Parameters,
) -> Metrics:
    """Take each input behind what GPTQ makes of the linears before it."""
    # Only the attention's phases train on the statistics. Any others are there to be looked at.
    keeps_statistics = io.keeps_hessians or settings.phase == ATTENTION
    with_original = keeps_statistics or bool(settings.gptq.drift_correction)
    # If GPTQ's result is kept, its outputs are the next layer's inputs. They cost only the last
    # linear here, as long as the statistics take all windows and that result is the whole layer.
    takes_all = settings.hessian.sequences == settings.calibration.sequences
    writes_outputs = io.propagates_packs and takes_all and not settings.phase and not block.experts

    activations, shrinkage = io.inputs["activations"].activations(), settings.gptq.shrinkage
    passes = LockStep(
        block,
        activations,
        fixed,
        solver.scales,
        settings.hessian,
        io.shares(),
        shrinkage,
        with_original,
        io.report,
    )
    chosen = ([n for n in names if n in solver.formats] for names in passes.wiring.shared_inputs)
    shared_inputs = list(filter(None, chosen))
    results: dict[str, GptqResult] = {}
    dampings: dict[str, float | None] = {}
    kept: dict[str, Tensor] = {}
    with closing(passes):
        for names in shared_inputs:
            statistics = passes.statistics(names[0])
            if keeps_statistics:
                kept |= {name: tensor.to("cpu", copy=True) for name, tensor in statistics.items()}
            solved, damping = solver.solve(names, statistics)
            dampings |= dict.fromkeys(names, damping)
            for name in list(solved):
                passes.substitute(solved[name].weight.parameters(name))
                results[name] = solved.pop(name).on_host()
        weights = save_solutions(io, model, block, results, solver.scales.gains)
        if with_original:
            passes.write_targets()
        if writes_outputs:
            passes.write_outputs(weights.digest())
    if kept:
        io.save(STATISTICS, kept)
    return {"shared_inputs": shared_inputs, "damping": dampings}
