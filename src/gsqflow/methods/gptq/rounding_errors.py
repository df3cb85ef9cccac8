"""The errors of rounding without error feedback, which are about those that GPTQ passes on."""

import torch
from torch import Tensor

from gsqflow.formats.base import CodeFormat, GgufFormat
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.scaling import divisors
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.solver import Solver


def rounding_errors(
    weight: Tensor, importance: Tensor, weight_format: CodeFormat, solver: Solver
) -> Tensor:
    """Return the error of each weight, if all are scaled and rounded at once."""
    if not isinstance(weight_format, GgufFormat):
        scales = solver.search_scales(weight, importance, weight_format)
        scaled = QuantizedWeight(torch.zeros_like(weight, dtype=torch.int8), scales)
        return weight - weight_format.round_under(weight, scaled).dequantize()
    grid, scaling = weight_format.grid, weight_format.SCALING
    d_and_dmin = weight_format.block_scales(weight, importance)
    values = weight.T.reshape(-1, scaling.sub_block, len(weight))
    fitted = scaling.fit(grid, values, importance.view(len(values), -1), d_and_dmin, solver.fused)
    values = values if fitted.offsets is None else values - fitted.offsets
    steps = divisors(fitted.fine_scales)
    if isinstance(grid, Codebook):
        metric = importance.view(-1, grid.vector).sqrt().diag_embed()
        vectors = (values / steps).reshape(len(metric), grid.vector, -1)
        codes = grid.ranked(vectors, metric, 1, solver.fused)[0].view(values.shape)
    else:
        codes = grid.nearest(values / steps)
    return (values - codes * steps).flatten(0, 1).T
