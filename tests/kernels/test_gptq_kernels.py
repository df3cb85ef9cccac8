from unittest.mock import patch

import pytest
import torch

from gsqflow.config.recipe import Gptq
from gsqflow.formats.grid import UniformGrid
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq import kernels
from gsqflow.methods.gptq.inverse_hessian import invert_hessian
from gsqflow.methods.gptq.solver import Solver, gptq_together


@pytest.mark.parametrize(
    ("bits", "group", "search"),
    [
        (1, 160, "weighted"),
        ("ternary", 64, "paper"),
        (2, 32, "weighted"),
        (3, 33, "weighted"),
        (4, 128, "weighted"),
    ],
)
def test_the_scale_search_matches_the_plain_one(bits, group, search):
    weight, importance = torch.randn(19, 3 * group), torch.rand(3 * group)
    weight[0] = 0
    scheme = Uniform(UniformGrid(bits), group, torch.bfloat16)
    solvers = (Solver(Gptq(scale_search=search), fused=fused) for fused in (True, False))
    with patch.object(kernels, "best_scales", wraps=kernels.best_scales) as kernel:
        fused, plain = (solver.search_scales(weight, importance, scheme) for solver in solvers)
    assert kernel.call_count == 1 and torch.equal(fused, plain)


@pytest.mark.parametrize(
    ("bits", "shape", "group"),
    [(1, (1, 5, 64), 64), (2, (2, 17, 160), 32), (3, (1, 3, 33), 33), (4, (2, 1, 128), 64)],
)
def test_the_column_loop_matches_the_plain_one(bits, shape, group):
    weights, inputs = (
        torch.randn(shape),
        torch.randn(shape[0], 300, shape[2]) @ torch.rand(shape[2], shape[2]),
    )
    inverses = [invert_hessian(each.T @ each, 0.01) for each in inputs]
    fused, plain = (
        gptq_together(
            list(weights),
            inverses,
            Uniform(UniformGrid(bits), group, torch.float16),
            Solver(Gptq(), fused=f),
        )
        for f in (True, False)
    )
    for ours, theirs in zip(fused, plain, strict=True):
        assert torch.equal(ours.weight.codes, theirs.weight.codes)
        torch.testing.assert_close(ours.unrounded, theirs.unrounded, atol=1e-4, rtol=0)
