"""GPTQ for matrices of any format: which solver takes them, and in what order of columns."""

from collections.abc import Sequence

from torch import Tensor

from gsqflow.formats.base import CodeFormat
from gsqflow.methods.gptq.solver import Curvature, GptqResult, Runs, Solver, gptq, gptq_together
from gsqflow.methods.gptq.sub_blocks import gptq_by_sub_blocks


def runs_of(weight_format: CodeFormat, solver: Solver) -> Runs:
    scaling = weight_format.scaling_for(solver.search)
    return Runs(weight_format.grid.vector, scaling.sub_block) if scaling else Runs()


def solve_matrices(
    weights: Sequence[Tensor],
    curvatures: Sequence[Curvature],
    weight_format: CodeFormat,
    solver: Solver,
) -> list[GptqResult]:
    """They have one shape, and their curvatures keep the format's `runs_of` together."""
    if scaling := weight_format.scaling_for(solver.search):
        return gptq_by_sub_blocks(weights, curvatures, weight_format, scaling, solver)
    if weight_format.has_plain_scales:
        return gptq_together(weights, curvatures, weight_format, solver)
    return [gptq(*each, weight_format, solver) for each in zip(weights, curvatures, strict=True)]
