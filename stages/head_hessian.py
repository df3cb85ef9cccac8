"""Take the Hessian of the head's inputs, in the original model.

Under it, a row's error counts by its effect on that token's logit.
"""

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.device import block_precision, windows_per_round
from gsqflow.errors import GsqflowError
from gsqflow.planning.graph.result_files import STATISTICS
from gsqflow.planning.graph.tables import HeadHessianSettings
from gsqflow.stage_io.io import JobIO, Metrics


def run(settings: HeadHessianSettings, io: JobIO) -> Metrics:
    tokens = io.inputs["tokens"].tokens()[: settings.hessian.sequences]
    total, done = torch.zeros((), device=io.device), 0
    # An earlier release's `measure` kept no Hessian.
    if (measured := io.inputs.get("measure")) and STATISTICS in measured.record.files:
        done = measured.metrics["tokens"] // tokens.shape[1]
        total = done * measured.load(STATISTICS)["hessian"]
    if len(rest := tokens[done:]):
        total = total + len(rest) * hessian_of(rest, settings.hessian.limit_outliers, io)
    if not total.isfinite().all():
        raise GsqflowError("The Hessian of the head holds NaN or infinite values.")
    io.save(STATISTICS, {"hessian": total / len(tokens)})
    return {"tokens": tokens.numel()}


@torch.no_grad()
def hessian_of(tokens: Tensor, limit_outliers: bool, io: JobIO) -> Tensor:
    model = io.model()
    sums = InputStatistics(model.width, model.device, limit_outliers)
    layers = len(model.blocks)
    rounds = tokens.split(windows_per_round(tokens.shape[1], model.width, model.device))
    for number, windows in enumerate(rounds):
        batches = model.embed_in_batches(windows)
        for layer in range(layers):
            with block_precision(model.device):
                model.advance(batches, range(layer, layer + 1))
            io.report(number * layers + layer + 1, len(rounds) * layers)
        with model.head():
            for states in batches:
                sums.add(model.head_inputs(states.hidden), None)
    return sums.hessian
