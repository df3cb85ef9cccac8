"""GPTQ for the embedding and the head, a few rows at a time."""

import torch
from torch import Tensor

from gsqflow.activations.hessian import InputStatistics
from gsqflow.config.recipe import Gptq
from gsqflow.device import block_precision, windows_per_round
from gsqflow.errors import GsqflowError
from gsqflow.formats.base import CodeFormat
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.inverse_hessian import (
    InverseHessian,
    KeptTogether,
    invert_hessian,
    shrunk,
)
from gsqflow.methods.gptq.layer import solver_for
from gsqflow.methods.gptq.solver import gptq
from gsqflow.models.block_model import BlockModel
from gsqflow.portions import PROFILES
from gsqflow.training.runtime import Report, Runtime


@torch.no_grad()
def head_hessian(model: BlockModel, tokens: Tensor, limit_outliers: bool, report: Report) -> Tensor:
    """Return the Hessian under which a row's error counts by its effect on that token's logit."""
    sums, layers = InputStatistics(model.width, model.device, limit_outliers), len(model.blocks)
    rounds = tokens.split(windows_per_round(tokens.shape[1], model.width, model.device))
    for number, windows in enumerate(rounds):
        batches = model.embed_in_batches(windows)
        for layer in range(layers):
            with block_precision(model.device):
                model.advance(batches, range(layer, layer + 1))
            report(number * layers + layer + 1, len(rounds) * layers)
        with model.head():
            for states in batches:
                sums.add(model.head_inputs(states.hidden), None)
    if not sums.hessian.isfinite().all():
        raise GsqflowError("The Hessian of the head holds NaN or infinite values.")
    return sums.hessian


@torch.no_grad()
def quantize_table(
    model: BlockModel,
    key: str,
    hessian: Tensor | None,
    weight_format: CodeFormat,
    settings: Gptq,
    runtime: Runtime,
) -> QuantizedWeight:
    """Return the quantized table on the host. Without a `hessian`, all errors count the same."""
    (count, width), solver = model.checkpoint.shape(key), solver_for(settings, runtime.fused)
    if hessian is None:
        inverse = InverseHessian.identity(width, model.device)
    else:
        hessian, together = shrunk(hessian, settings.shrinkage), KeptTogether.of(weight_format)
        inverse = invert_hessian(hessian, settings.damping, solver.by_importance, together)
    size, parts = max(1, PROFILES[model.device.type].table_weights // width), []
    for start in range(0, count, size):
        rows = model.read_rows(key, range(start, start + size))
        if not rows.isfinite().all():
            raise GsqflowError(f"{key} holds NaN or infinite values.")
        solved = gptq(rows, inverse, weight_format, solver).weight
        parts.append(QuantizedWeight(**{name: part.cpu() for name, part in solved.parts().items()}))
        runtime.supervisor.report(start + len(rows), count)
    return QuantizedWeight.joined(parts)
