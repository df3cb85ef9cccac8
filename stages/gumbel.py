"""Train a layer's linears, other than its routed experts: all at once, or those of one phase."""

from contextlib import ExitStack
from functools import partial

import torch

from gsqflow.activations.arrays import ATTENTION_TARGETS
from gsqflow.activations.sets import targets_array
from gsqflow.activations.statistics import input_statistics
from gsqflow.config.groups import MLP, QK, VO, phase_of
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.lookup import code_format
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.layer import LayerSolver
from gsqflow.methods.gsq.layer import train_codes
from gsqflow.models.block import Block, Parameters
from gsqflow.planning.graph.layers import GumbelSettings
from gsqflow.planning.graph.result_files import LOSSES, STATISTICS, UNROUNDED, WEIGHTS
from gsqflow.seeds import derive_seed
from gsqflow.stage_io.io import JobIO, Metrics
from gsqflow.training.layer import INHERITED, ROUNDED, BuildObjective, LayerProblem
from gsqflow.training.objectives.block import BlockObjective
from gsqflow.training.objectives.hessian import HessianObjective, LinearTarget
from gsqflow.training.objectives.logits import LogitError


def run(settings: GumbelSettings, io: JobIO) -> Metrics:
    layer, phase, text = settings.layer, settings.phase, settings.calibration
    solved, earlier = io.weights("gptq"), io.weights("earlier")
    schemes = settings.solving.schemes(io.allocation).chosen(solved.linears, phase)
    initial = QuantizedBlock({n: solved.linears[n] for n in schemes}, solved.norms | earlier.norms)
    formats = {name: code_format(schemes[name], w.shape[1]) for name, w in initial.linears.items()}
    in_file = io.init_gguf.weights(layer, schemes)
    model = io.model()
    with model.block(layer) as block, ExitStack() as held:
        objective: BuildObjective
        if phase == QK:
            targets = linear_targets(settings, io, block, formats)
            objective = partial(HessianObjective, targets, text.sequences)
        else:
            activations = io.inputs["activations"].activations()
            # Without its MLP, a block puts out its input plus the attention's output.
            silent = [name for name in block.linears if phase == VO and phase_of(name) == MLP]
            held.enter_context(block.silencing(silent))
            array = ATTENTION_TARGETS if silent else targets_array(block)
            model.narrow(block.module)
            group = io.runtime.process_group
            streams = activations.quantized, activations.targets(partial(map, block), array, group)
            held.enter_context(
                block.holding(earlier.parameters() | io.init_gguf.fixed(block, schemes))
            )
            error = logit_error(io, held) if io.several("tables") else None
            objective = partial(
                BlockObjective, block, schemes, *streams, text.sequences, error=error
            )
        baseline = QuantizedBlock(in_file, {}) if in_file else None
        compared = partial(references, block, initial, formats) if settings.explained else dict
        windows = text.held_out_windows, text.length
        outcome = train_codes(
            LayerProblem(layer, initial, objective, *windows, baseline, compared),
            formats=formats,
            rates={name: settings.rates(scheme.bits) for name, scheme in schemes.items()},
            load_unrounded=partial(io.inputs["gptq"].load, UNROUNDED),
            gumbel=settings.gumbel,
            seed=derive_seed(text.seed, layer, "gumbel", *([phase] if phase else [])),
            runtime=io.runtime,
        )
    io.save(WEIGHTS, (earlier | outcome.block).tensors())
    io.save(LOSSES, outcome.curves)
    return outcome.metrics | ({"loss": "kl"} if io.several("tables") else {})


def logit_error(io: JobIO, held: ExitStack) -> LogitError:
    models = io.quantized_model(), io.model()
    for model in models:
        held.enter_context(model.head())
        model.narrow(model.model)
    return LogitError(*models)


def references(
    block: Block, initial: QuantizedBlock[QuantizedWeight], formats: dict[str, CodeFormat]
) -> dict[str, Parameters]:
    """Return the original weights, and these rounded to nearest under the initial scales."""
    weights = {name: block.weights[name].detach() for name in formats}
    rounded = {n: formats[n].round_under(w.float(), initial.linears[n]) for n, w in weights.items()}
    return {
        INHERITED: {f"{name}.weight": own for name, own in weights.items()},
        ROUNDED: QuantizedBlock(rounded, initial.norms).parameters(),
    }


@torch.no_grad()
def linear_targets(
    settings: GumbelSettings, io: JobIO, block: Block, formats: dict[str, CodeFormat]
) -> dict[str, LinearTarget]:
    """Return what GPTQ aimed at, with the Hessians of the training and the held-out windows."""
    stream, taken = io.inputs["activations"].activations().quantized, io.inputs["hessian"]
    batches = stream.batches(settings.calibration.held_out_windows, block.layer)
    held_out = input_statistics(block, formats, batches, io.device, settings.limit_outliers)
    unseen, seen = held_out.tensors(block.layer), taken.load(STATISTICS)
    solver = LayerSolver(block.weights, formats, settings.solving.gptq)
    targets: dict[str, LinearTarget] = {}
    for names in taken.metrics["shared_inputs"]:
        if own := [name for name in names if name in formats]:
            weights = solver.targets(names, seen, solver.inverse_hessian(names, seen))
            hessians = seen[f"{names[0]}.hessian"], unseen[f"{own[0]}.hessian"]
            targets |= {name: LinearTarget(weights[name], *hessians) for name in own}
    return targets
