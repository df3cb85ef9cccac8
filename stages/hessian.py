"""Take the statistics of each distinct input of a layer's linears."""

import torch

from gsqflow.activations.statistics import BlockStatistics
from gsqflow.device import block_precision
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.gptq.layer import corrected, curvature_for, solve_linears
from gsqflow.methods.gptq.taps import Tap
from gsqflow.store.layout import LINEAR_TARGETS, TARGETS
from gsqflow.tensor_files import STATISTICS


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    statistics = one_by_one(job) if "sequential" in job.settings else all_at_once(job)
    job.save(STATISTICS, {n: t for each in statistics for n, t in each.tensors(job.layer).items()})
    return {
        "shared_inputs": [names for each in statistics for names in each.shared_inputs],
        "tokens": job.settings["sequences"] * job.config.data.length,
    }


def one_by_one(job: JobIO) -> list[BlockStatistics]:
    """Take a pass for each input, behind what GPTQ makes of the linears before it."""
    activations, model, results = job.activations(), job.model(), []
    original, quantized = activations.original, activations.quantized
    passes = original.passes(range(job.settings["sequences"]))
    with model.block(job.layer) as block:
        chosen = job.schemes(block.linears)
        done = job.weights("earlier").parameters() | job.unrefined(block, chosen)
        with block_precision(job.device):
            taps = Tap.all_of(block, original.read_states([0], job.layer))
        taps = [tap for tap in taps if chosen.keys() & tap.readers]
        for number, tap in enumerate(taps):
            sums = BlockStatistics(chosen, job.device, job.recipe.hessian.limit_outliers)
            for place, sequences in enumerate(passes, 1):
                with block_precision(job.device):
                    clean, stream = tap(original.read_states(sequences, job.layer))
                    with block.holding(done):
                        drifted, behind = tap(quantized.read_states(sequences, job.layer))
                lag = None if stream is None or behind is None else stream - behind
                count = len(sequences)
                sums.add({tap.readers: clean}, {tap.readers: drifted}, count, count, lag)
                job.report(number * len(passes) + place, len(taps) * len(passes))
            results.append(sums)
            if tap is not taps[-1]:
                (names,), tensors = sums.shared_inputs, sums.tensors(job.layer)
                curvature = curvature_for(job, names, tensors[f"{names[0]}.hessian"])
                targets = corrected(job, block, names, tensors, curvature)
                solved = solve_linears(job, model, targets, chosen, curvature)
                done |= {
                    f"{name}.weight": each.weight.dequantize() for name, each in solved.items()
                }
    return results


def all_at_once(job: JobIO) -> list[BlockStatistics]:
    activations, count = job.activations(), job.settings["sequences"]
    original, quantized = activations.original, activations.quantized
    earlier = job.weights("earlier").parameters()
    # The original block's outputs fall out of this pass, and are kept as the training targets.
    with (
        job.model().block(job.layer) as block,
        activations.writing_targets(LINEAR_TARGETS if block.experts else TARGETS) as targets,
    ):
        limit_outliers = job.recipe.hessian.limit_outliers
        chosen = job.schemes(block.linears)
        earlier |= job.unrefined(block, chosen)
        statistics = BlockStatistics(chosen, job.device, limit_outliers)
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
    return [statistics]
