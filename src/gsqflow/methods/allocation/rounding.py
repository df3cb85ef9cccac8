"""What each format costs a matrix, from rounding a sample of its weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from gsqflow.formats.base import CodeFormat, FittedFormat
from gsqflow.formats.codebooks import Codebook
from gsqflow.formats.scaling import divisors
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gptq.solver import Solver

NEARLY_ZERO = 1e-20
CODEBOOK_ROWS = slice(2, None, 4)  # of a sample, since codebooks are slow to search


@dataclass(frozen=True)
class Sample:
    rows: Tensor  # each stands for an equal share of the matrix's sensitivity
    importance: Tensor  # of each column, as the choice of scales sees it
    prices: Tensor  # the KL, summed over tokens, of a squared error in a column of every row


def format_costs(
    samples: Sequence[Sample], formats: Mapping[str, CodeFormat], solver: Solver
) -> list[dict[str, float]]:
    """Return the KL that each format adds to each matrix, summed over the tokens.

    The samples lie side by side as one matrix, since one alone would be mostly overhead.
    """
    if not formats:
        return [{} for _ in samples]
    rows, widths = torch.cat([s.rows for s in samples], 1), [len(s.prices) for s in samples]
    importance = torch.cat([sample.importance for sample in samples])

    def by_row(code_format: CodeFormat, which: slice) -> Tensor:
        errors = rounding_errors(rows[which], importance, code_format, solver).square()
        parts = zip(errors.split(widths, 1), samples, strict=True)
        return torch.stack([part @ sample.prices for part, sample in parts])

    scalar = {
        name: by_row(code_format, slice(None))
        for name, code_format in formats.items()
        if code_format.grid.vector == 1
    }
    # Rows differ greatly, so the first scalar format tells how a codebook's few stand for all.
    first = next(iter(scalar.values()))
    factor = first.mean(1) / first[:, CODEBOOK_ROWS].sum(1).clamp_min(NEARLY_ZERO)
    costs = {name: row_costs.mean(1) for name, row_costs in scalar.items()}
    for name in formats.keys() - scalar.keys():
        costs[name] = factor * by_row(formats[name], CODEBOOK_ROWS).sum(1)
    by_matrix = torch.stack([costs[name] for name in formats], 1).tolist()
    return [dict(zip(formats, kls, strict=True)) for kls in by_matrix]


def rounding_errors(
    weight: Tensor, importance: Tensor, weight_format: CodeFormat, solver: Solver
) -> Tensor:
    """Return the error of each weight, if all are scaled and rounded at once."""
    if not isinstance(weight_format, FittedFormat):
        scales = solver.search_scales(weight, importance, weight_format)
        scaled = QuantizedWeight(torch.zeros_like(weight, dtype=torch.int8), scales)
        return weight - weight_format.round_under(weight, scaled).dequantize()
    grid, scaling = weight_format.grid, weight_format.scaling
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
