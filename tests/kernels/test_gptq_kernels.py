import pytest
import torch

from gsqflow.quant.gptq import factorize, gptq_together, search_scales
from gsqflow.quant.grid import Grid


@pytest.mark.parametrize(("bits", "group"), [(2, 32), (3, 33), (4, 128)])
def test_the_scale_search_matches_the_plain_one(bits, group):
    weight, importance = torch.randn(19, 3 * group), torch.rand(3 * group)
    weight[0] = 0
    fused, plain = (
        search_scales(weight, importance, Grid(bits), group, torch.bfloat16, f)
        for f in (True, False)
    )
    assert torch.equal(fused, plain)


@pytest.mark.parametrize(
    ("bits", "shape", "group"), [(2, (2, 17, 160), 32), (3, (1, 3, 33), 33), (4, (2, 1, 128), 64)]
)
def test_the_column_loop_matches_the_plain_one(bits, shape, group):
    weights, inputs = (
        torch.randn(shape),
        torch.randn(shape[0], 300, shape[2]) @ torch.rand(shape[2], shape[2]),
    )
    curvatures = [factorize(each.T @ each, 0.01) for each in inputs]
    fused, plain = (
        gptq_together(list(weights), curvatures, Grid(bits), group, torch.float16, f)
        for f in (True, False)
    )
    for ours, theirs in zip(fused, plain, strict=True):
        assert torch.equal(ours.weight.codes, theirs.weight.codes)
        torch.testing.assert_close(ours.unrounded, theirs.unrounded, atol=1e-4, rtol=0)
