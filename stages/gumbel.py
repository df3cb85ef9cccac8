"""Train a layer's linears, other than its routed experts: all at once, or those of one phase."""

from collections.abc import Collection
from contextlib import ExitStack
from functools import partial

import torch

from gsqflow.activations.arrays import ATTENTION_TARGETS
from gsqflow.activations.sets import targets_array
from gsqflow.activations.statistics import input_statistics
from gsqflow.activations.stream import Stream
from gsqflow.config.groups import MLP, QK, VO, phase_of
from gsqflow.config.recipe import Gptq, Quant
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import code_format
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import KeptTogether
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gptq.solver import Solver
from gsqflow.methods.gsq.layer import train_codes
from gsqflow.models.block import Block, Parameters
from gsqflow.models.block_model import BlockModel
from gsqflow.models.likely_tokens import common_tokens, narrow_head
from gsqflow.planning.graph.gsq import GumbelSettings
from gsqflow.planning.graph.result_files import LOSSES, STATISTICS, UNROUNDED, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.training.layer import (
    INHERITED,
    ROUNDED,
    BuildObjective,
    LayerProblem,
    Outcome,
    untrained,
)
from gsqflow.training.objectives.block import BlockObjective
from gsqflow.training.objectives.hessian import HessianObjective, LinearTarget
from gsqflow.training.objectives.logits import LogitError

SAMPLED_WINDOWS, SAMPLED_POSITIONS = 32, 2048  # that show which tokens are common


def run(settings: GumbelSettings, io: JobIO) -> Metrics:
    from_gptq, earlier = io.weights("gptq"), io.weights("earlier")
    schemes = settings.solving.schemes(io.allocation).chosen(from_gptq.linears, settings.phase)
    linears = {name: from_gptq.linears[name] for name in schemes}
    initial = QuantizedBlock(linears, from_gptq.norms | earlier.norms)
    if settings.gumbel.steps or io.init_gguf.file:
        outcome = best_weights(settings, io, schemes, initial, earlier)
    else:
        outcome = untrained(initial)
    io.save(WEIGHTS, (earlier | outcome.block).tensors())
    io.save(LOSSES, outcome.curves)
    return outcome.metrics | ({"loss": "kl"} if io.several("tables") else {})


def best_weights(
    settings: GumbelSettings,
    io: JobIO,
    schemes: dict[str, Quant],
    initial: QuantizedBlock[QuantizedWeight],
    earlier: QuantizedBlock[QuantizedWeight],
) -> Outcome[QuantizedWeight]:
    """Train, and choose among the initial weights, the trained ones and a refined file's."""
    layer, phase, calibration = settings.layer, settings.phase, settings.calibration
    formats = {n: code_format(schemes[n], weight.shape[1]) for n, weight in initial.linears.items()}
    in_refined_file = io.init_gguf.weights(layer, schemes)

    model = io.model()
    with model.block(layer) as block, ExitStack() as held:
        if phase == QK:
            objective = hessian_objective(settings, io, block, formats)
        else:
            objective = block_objective(settings, io, model, block, schemes, earlier, held)
        problem = LayerProblem(
            layer=layer,
            initial=initial,
            build_objective=objective,
            held_out=calibration.held_out_windows,
            length=calibration.length,
            baseline=QuantizedBlock(in_refined_file, {}) if in_refined_file else None,
            references=partial(references, io, settings.solving.gptq, block, initial, formats),
        )
        return train_codes(
            problem,
            formats=formats,
            rates={name: settings.rates(scheme.bits) for name, scheme in schemes.items()},
            load_unrounded=partial(io.inputs["gptq"].load, UNROUNDED),
            gumbel=settings.gumbel,
            seed=derive_seed(calibration.seed, layer, "gumbel", *([phase] if phase else [])),
            runtime=io.runtime,
        )


def block_objective(
    settings: GumbelSettings,
    io: JobIO,
    model: BlockModel,
    block: Block,
    trained: Collection[str],
    earlier: QuantizedBlock[QuantizedWeight],
    held: ExitStack,
) -> BuildObjective:
    """Aim at the original block's output. Until `held` closes, the `earlier` weights stand in."""
    # The phase of v and o aims at the attention's output. Without its MLP, a block puts out that
    # plus its input.
    silent = [name for name in block.linears if settings.phase == VO and phase_of(name) == MLP]
    held.enter_context(block.silencing(silent))
    model.cast(block.module)

    # The targets come first, while the block still has its original weights.
    activations = io.inputs["activations"].activations()
    array = ATTENTION_TARGETS if silent else targets_array(block)
    targets = activations.targets(partial(map, block), array, io.runtime.process_group)
    held.enter_context(block.holding(earlier.parameters() | io.init_gguf.fixed(block, trained)))

    error = logit_error(io, targets, held) if io.several("tables") else None
    inputs, shares = activations.quantized, io.shares()
    return partial(BlockObjective, block, trained, inputs, targets, shares, error=error)


def logit_error(io: JobIO, targets: Stream, held: ExitStack) -> LogitError:
    """Return the last layer's loss behind the quantized head: the KL to the original's logits."""
    quantized, original = io.quantized_model(), io.model()
    # Spread over many windows, since each has a subject of its own.
    windows = range(min(SAMPLED_WINDOWS, targets.shape[0]))
    step = max(1, len(windows) * targets.shape[1] // SAMPLED_POSITIONS)
    sample = torch.cat([targets.read([window])[:, ::step] for window in windows])
    tokens = common_tokens(original, sample)
    for model in (quantized, original):
        held.enter_context(narrow_head(model, tokens))
    return LogitError(quantized, original)


def references(
    io: JobIO,
    gptq: Gptq,
    block: Block,
    initial: QuantizedBlock[QuantizedWeight],
    formats: dict[str, CodeFormat],
) -> dict[str, Parameters]:
    """Return the original weights, and these rounded to nearest under the initial scales."""
    weights = {name: block.weights[name].detach() for name in formats}
    scales = io.column_scales(block, formats, gptq)
    rounded = {
        name: formats[name].round_under(scales.scaled(name, weight.float()), initial.linears[name])
        for name, weight in weights.items()
    }
    return {
        INHERITED: {f"{name}.weight": weight for name, weight in weights.items()},
        ROUNDED: QuantizedBlock(rounded, initial.norms).parameters(),
    }


@torch.no_grad()
def hessian_objective(
    settings: GumbelSettings, io: JobIO, block: Block, formats: dict[str, CodeFormat]
) -> BuildObjective:
    """Aim at the targets of GPTQ, under the Hessians of the training and held-out windows."""
    stream = io.inputs["activations"].activations().quantized
    windows, shares = settings.calibration.held_out_windows, io.shares()
    statistics = input_statistics(block, formats, stream, windows, settings.weighted, shares)
    training, held_out = io.inputs["hessian"].load(STATISTICS), statistics.tensors(block.layer)
    layer = LayerSolver(block.weights, formats, Solver(settings.solving.gptq))
    targets: dict[str, LinearTarget] = {}
    for names in io.inputs["hessian"].metrics["shared_inputs"]:
        if trained := [name for name in names if name in formats]:
            hessians = training[f"{names[0]}.hessian"], held_out[f"{trained[0]}.hessian"]
            _, weights = layer.targets(names, hessians[0], training, KeptTogether())
            targets |= {name: LinearTarget(weights[name], *hessians) for name in trained}
    return partial(HessianObjective, targets)
