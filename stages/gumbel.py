"""Train a layer's linears, other than its routed experts: all at once, or those of one phase."""

from collections.abc import Collection
from functools import partial

import torch

from gsqflow.activations.statistics import BlockStatistics
from gsqflow.config.groups import MLP, QK, VO, phase_of
from gsqflow.device import block_precision
from gsqflow.formats.block import QuantizedBlock
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.jobs.training import held_out_windows, improve
from gsqflow.methods.gptq.layer import corrected, curvature_for
from gsqflow.models.block import Block
from gsqflow.store.layout import ATTENTION_TARGETS, LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import STATISTICS, WEIGHTS
from gsqflow.training.objectives.block import BlockObjective
from gsqflow.training.objectives.hessian import HessianObjective, LinearTarget


def run(job: JobIO) -> Metrics:
    found, earlier, phase = job.weights("gptq"), job.weights("earlier"), job.job.phase
    schemes, training = job.schemes(found.linears), job.config.data.sequences
    start = QuantizedBlock({n: found.linears[n] for n in schemes}, found.norms | earlier.norms)
    activations = job.activations()
    with job.model().block(job.layer) as block:
        if phase == QK:
            objective = partial(HessianObjective, linear_targets(job, block, schemes), training)
            trained, metrics = improve(job, start, schemes, objective)
        else:
            # Without its MLP, a block puts out its input plus the attention's output.
            silent = [name for name in block.linears if phase == VO and phase_of(name) == MLP]
            array = ATTENTION_TARGETS if silent else LINEAR_TARGETS if block.experts else TARGETS
            with block.silencing(silent):
                targets = activations.targets(partial(map, block), array)
                with block.holding(earlier.parameters() | job.unrefined(block, schemes)):
                    arguments = block, schemes, activations.quantized, targets, training
                    build = partial(BlockObjective, *arguments)
                    trained, metrics = improve(job, start, schemes, build, in_file(job, schemes))
    job.save(WEIGHTS, (earlier | trained).tensors())
    return metrics


def in_file(job: JobIO, linears: Collection[str]) -> QuantizedBlock | None:
    if not job.start_file:
        return None
    return QuantizedBlock({name: job.file_weight(name) for name in linears}, {})


@torch.no_grad()
def linear_targets(job: JobIO, block: Block, linears: Collection[str]) -> dict[str, LinearTarget]:
    """Return what GPTQ aimed at, with the Hessians of the training and the held-out windows."""
    stream = job.activations().quantized
    held_out = BlockStatistics(linears, job.device, job.recipe.hessian.limit_outliers)
    for sequences in stream.passes(held_out_windows(job)):
        with block_precision(job.device):
            inputs = block.inputs(stream.read_states(sequences, job.layer))
        held_out.add(inputs, None, len(sequences), len(sequences))
    unseen, seen = held_out.tensors(job.layer), job.load("hessian", STATISTICS)
    targets = {}
    for names in job.record("hessian").metrics["shared_inputs"]:
        if own := [name for name in names if name in linears]:
            hessian = seen[f"{names[0]}.hessian"]
            weights = corrected(job, block, names, seen, curvature_for(job, names, hessian))
            for name in own:
                targets[name] = LinearTarget(weights[name], hessian, unseen[f"{own[0]}.hessian"])
    return targets
