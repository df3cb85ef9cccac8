"""Store what a layer hands to its routed experts, behind its quantized attention."""

import torch

from gsqflow.activations.routed import RoutedTokens
from gsqflow.device import block_precision
from gsqflow.planning.graph.settings import LayerSettings
from gsqflow.stage_io.io import JobIO, Metrics


@torch.no_grad()
def run(settings: LayerSettings, io: JobIO) -> Metrics:
    activations, parameters = (
        io.inputs["activations"].activations(),
        io.weights("gumbel").parameters(),
    )
    differ = activations.streams_differ or bool(parameters)
    with io.model().block(settings.layer) as block:
        assert block.experts
        routed = RoutedTokens.create(io.folder, activations.original, block.experts.width, differ)
        every = range(routed.sequences)
        clean = activations.original.batches(every, settings.layer)
        drifted = activations.quantized.batches(every, settings.layer)
        with block_precision(io.device):
            weights = block.cast({})
            parameters = block.cast(weights | parameters)
        with routed.writing():
            for sequences, states in zip(activations.original.passes(), clean, strict=True):
                with block_precision(io.device):
                    original = block.routing(states, weights)
                    quantized = block.routing(next(drifted), parameters) if differ else original
                name = f"The input of layer {settings.layer}'s experts"
                routed.write(sequences, states.hidden, original, quantized, name)
                io.report(sequences[-1] + 1, routed.sequences)
    return {"streams": 1 + differ}
