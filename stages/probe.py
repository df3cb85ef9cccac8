"""Measure the whole model's KL with one group of a layer's linears quantized, for each width."""

import math
from collections.abc import Iterator

import torch

from gsqflow.activations.statistics import BlockStatistics
from gsqflow.config.groups import grouped
from gsqflow.device import block_precision
from gsqflow.errors import GsqflowError
from gsqflow.evaluation.scoring import divergences
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.gptq.layer import curvature_for, solve_linears
from gsqflow.models.adapter import BlockModel
from gsqflow.models.block import Block, Parameters
from gsqflow.models.states import States
from gsqflow.pipeline.budget import fixed_bits
from gsqflow.tensor_files import TOKENS


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    model, settings, layer = job.model(), job.settings, job.layer
    tokens = job.load("tokens", TOKENS)["tokens"].long()
    held_out = tokens[job.config.data.sequences :][: settings["windows"]]
    seen, unseen = map(model.embed_in_batches, (tokens[: settings["sequences"]], held_out))
    batches = seen + unseen
    with block_precision(job.device):
        model.advance(batches, range(layer))
    seen, unseen = batches[: len(seen)], batches[len(seen) :]

    trials: list[tuple[str, int]] = []
    with model.block(layer) as block:
        groups = grouped(job.schemes(block.linears))
        metrics: Metrics = {
            name: {
                "weights": sum(block.linears[linear].weight.numel() for linear in linears),
                "bits": fixed_bits(job.config, layer, linears),
                "kl": {},
            }
            for name, linears in groups.items()
        }
        free = {name: linears for name, linears in groups.items() if not metrics[name]["bits"]}
        batches = outputs(job, block, unseen, {})
        for name, bits, parameters in quantized(job, model, block, free, seen):
            trials.append((name, bits))
            batches += outputs(job, block, unseen, parameters)
    if not trials:
        return {"groups": metrics}

    for later in range(layer + 1, len(model.blocks)):
        with block_precision(job.device):
            model.advance(batches, range(later, later + 1))
        job.report(later - layer, len(model.blocks) - layer)
    original, *changed = torch.cat([states.hidden for states in batches]).split(len(held_out))
    for (name, bits), kl in zip(trials, divergences(model, original, changed), strict=True):
        if not math.isfinite(kl):
            raise GsqflowError(f"With layer {layer}'s {name} at {bits} bits, the KL isn't finite.")
        metrics[name]["kl"][str(bits)] = kl
    return {"groups": metrics}


def outputs(job: JobIO, block: Block, inputs: list[States], changed: Parameters) -> list[States]:
    with block_precision(job.device):
        results = zip(inputs, block.run(inputs, changed), strict=True)
        return [states.after(job.layer, made) for states, made in results]


def quantized(
    job: JobIO,
    model: BlockModel,
    block: Block,
    groups: dict[str, list[str]],
    inputs: list[States],
) -> Iterator[tuple[str, int, Parameters]]:
    """Yield each group's weights as GPTQ leaves them at each width."""
    chosen = job.schemes(name for linears in groups.values() for name in linears)
    sums = BlockStatistics(chosen, job.device, job.settings["limit_outliers"])
    for states in inputs if groups else ():
        with block_precision(job.device):
            traced = block.inputs(states)
        sums.add(traced, None, len(states.hidden), len(states.hidden))
    statistics = sums.tensors(job.layer)
    for group, linears in groups.items():
        parts = [
            (own, curvature_for(job, names, statistics[f"{names[0]}.hessian"]))
            for names in sums.shared_inputs
            if (own := [name for name in names if name in linears])
        ]
        for bits in job.settings["candidates"]:
            parameters: Parameters = {}
            for names, curvature in parts:
                targets = {name: block.linears[name].weight for name in names}
                quants = {name: chosen[name].model_copy(update={"bits": bits}) for name in names}
                solved = solve_linears(job, model, targets, quants, curvature)
                parameters |= {
                    f"{n}.weight": each.weight.dequantize() for n, each in solved.items()
                }
            yield group, bits, parameters
