"""Store what a layer hands to its routed experts, behind its quantized attention."""

import torch

from gsqflow.activations.routed import RoutedTokens
from gsqflow.device import block_precision
from gsqflow.jobs.io import JobIO, Metrics
from gsqflow.models.routing import GATE_UP


@torch.no_grad()
def run(job: JobIO) -> Metrics:
    activations, parameters = job.activations(), job.weights("gumbel").parameters()
    differ = activations.streams_differ or bool(parameters)
    with job.model().block(job.layer) as block:
        assert block.experts
        width = block.experts.shapes[GATE_UP][-1]
        routed = RoutedTokens.create(job.folder, activations.original, width, differ)
        for sequences in activations.original.passes():
            states = activations.original.read_states(sequences, job.layer)
            with block_precision(job.device):
                original = quantized = block.routing(states)
                if differ:
                    drifted = activations.quantized.read_states(sequences, job.layer)
                    quantized = block.routing(drifted, parameters)
            name = f"The input of layer {job.layer}'s experts"
            routed.write(sequences, states.hidden, original, quantized, name)
            job.report(sequences[-1] + 1, routed.sequences)
    return {"streams": 1 + differ}
