"""Find each linear's initial binary factors."""

from gsqflow.activations.statistics import input_statistics
from gsqflow.formats.block import QuantizedBlock
from gsqflow.methods.littlebit.layer import factorize_linears
from gsqflow.planning.graph.factors import FactorizeSettings
from gsqflow.planning.graph.result_files import WEIGHTS
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: FactorizeSettings, io: JobIO) -> Metrics:
    model, stream = io.model(), io.inputs["activations"].activations().quantized
    with model.block(settings.layer) as block:
        schemes = settings.schemes(io.allocation).chosen(block.linears)
        windows = range(settings.sequences)
        statistics = input_statistics(block, schemes, stream, windows, weighted=True, shares={})
        linears = factorize_linears(block, schemes, statistics, io.report)
        norms = model.stored_norms(block)
    io.save(WEIGHTS, QuantizedBlock(linears, norms).tensors())
    return {"ranks": {name: factors.middle.shape[1] for name, factors in linears.items()}}
