import pytest
import torch

from gsqflow.formats.grid import Grid
from gsqflow.formats.scale_search import SEARCHES, Scheme, search_scales
from gsqflow.methods.gptq.solver import Solver, factor_hessian, gptq_together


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
    fused, plain = (
        search_scales(
            weight, importance, Scheme(Grid(bits), group, torch.bfloat16), SEARCHES[search], f
        )
        for f in (True, False)
    )
    assert torch.equal(fused, plain)


@pytest.mark.parametrize(
    ("bits", "shape", "group"),
    [(1, (1, 5, 64), 64), (2, (2, 17, 160), 32), (3, (1, 3, 33), 33), (4, (2, 1, 128), 64)],
)
def test_the_column_loop_matches_the_plain_one(bits, shape, group):
    weights, inputs = (
        torch.randn(shape),
        torch.randn(shape[0], 300, shape[2]) @ torch.rand(shape[2], shape[2]),
    )
    curvatures = [factor_hessian(each.T @ each, 0.01) for each in inputs]
    fused, plain = (
        gptq_together(
            list(weights), curvatures, Scheme(Grid(bits), group, torch.float16), Solver(fused=f)
        )
        for f in (True, False)
    )
    for ours, theirs in zip(fused, plain, strict=True):
        assert torch.equal(ours.weight.codes, theirs.weight.codes)
        torch.testing.assert_close(ours.unrounded, theirs.unrounded, atol=1e-4, rtol=0)
