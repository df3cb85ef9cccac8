"""Find each linear's starting binary factors."""

import torch

from gsqflow.activations.statistics import BlockStatistics
from gsqflow.device import block_precision
from gsqflow.formats.binary_factors import FactoredBlock
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.methods.littlebit.factorization import factorize_weight
from gsqflow.tensor_files import WEIGHTS


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    model, stream, linears = job.model(), job.activations().quantized, {}
    with model.block(job.layer) as block:
        chosen = job.schemes(block.linears)
        sums = BlockStatistics(chosen, job.device, limit_outliers=True)
        for sequences in stream.passes(range(job.settings["sequences"])):
            with block_precision(job.device):
                inputs = block.inputs(stream.read_states(sequences, job.layer))
            sums.add(inputs, None, len(sequences), len(sequences))
        statistics = sums.tensors(job.layer)
        for names in sums.shared_inputs:
            power = statistics[f"{names[0]}.hessian"].diagonal()
            for name in names:
                weight, quant = block.linears[name].weight, chosen[name]
                rank = quant.rank(name, *weight.shape)
                linears[name] = factorize_weight(weight, power, rank, quant.paths)
                job.report(len(linears), len(chosen))
        norms = model.stored_norms(block)
    job.save(WEIGHTS, FactoredBlock(linears, norms).tensors())
    return {"ranks": {name: factors.middle.shape[1] for name, factors in linears.items()}}
