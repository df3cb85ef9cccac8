"""Take the statistics of each distinct input of a layer's linears."""

import torch

from gsqflow.device import block_precision
from gsqflow.models.statistics import BlockStatistics
from gsqflow.runner.context import Context, Figures
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import STATISTICS


@torch.no_grad()
def run(job: Context) -> Figures:
    activations, count = job.activations(), job.settings["sequences"]
    original, quantized = activations.original, activations.quantized
    earlier = job.weights("earlier").parameters()
    # The original block's outputs fall out of this pass, and are kept as the training targets.
    with (
        job.model().block(job.layer) as block,
        activations.writing_targets(LINEAR_TARGETS if block.experts else TARGETS) as targets,
    ):
        limit_outliers = job.recipe.hessian.limit_outliers
        statistics = BlockStatistics(job.schemes(block.linears), job.device, limit_outliers)
        for sequences in original.passes():
            used = len([sequence for sequence in sequences if sequence < count])
            if not used and targets is None:
                break
            with block_precision(job.device):
                outputs, inputs = block.trace(original.read_states(sequences, job.layer))
                drifted = None
                if used and (activations.streams_differ or earlier):
                    with block.holding(earlier):
                        drifted = block.inputs(quantized.read_states(sequences, job.layer))
            if targets is not None:
                targets.write_states(sequences, outputs, activations.targets_name)
            if used:
                statistics.add(inputs, drifted, len(sequences), used)
            job.report(sequences[-1] + 1, original.shape[0])

    job.save(STATISTICS, statistics.tensors(job.layer))
    return {"shared_inputs": statistics.shared_inputs, "tokens": count * original.shape[1]}
