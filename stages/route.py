"""Store what a layer hands to its routed experts, behind its quantized attention."""

import torch

from gsqflow.activations.routed import RoutedTokens
from gsqflow.device import block_precision
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.routing import GATE_UP
from gsqflow.pipeline.settings import LayerSettings


@torch.no_grad()
def run(settings: LayerSettings, io: JobIO) -> Metrics:
    activations, parameters = (
        io.inputs["activations"].activations(),
        io.weights("gumbel").parameters(),
    )
    differ = activations.streams_differ or bool(parameters)
    with io.model().block(settings.layer) as block:
        assert block.experts
        width = block.experts.shapes[GATE_UP][-1]
        routed = RoutedTokens.create(io.folder, activations.original, width, differ)
        for sequences in activations.original.passes():
            states = activations.original.read_states(sequences, settings.layer)
            with block_precision(io.device):
                original = quantized = block.routing(states)
                if differ:
                    drifted = activations.quantized.read_states(sequences, settings.layer)
                    quantized = block.routing(drifted, parameters)
            name = f"The input of layer {settings.layer}'s experts"
            routed.write(sequences, states.hidden, original, quantized, name)
            io.report(sequences[-1] + 1, routed.sequences)
    return {"streams": 1 + differ}
