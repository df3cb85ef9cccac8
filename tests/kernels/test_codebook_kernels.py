"""The kernels for lookup tables and codebooks, in Triton's interpreter."""

import pytest
import torch
from support.kernel_noise import kernel_noise
from support.reference import COOLING, FIRST, assert_trains_as_the_reference, matrix
from support.steps import FixedNoise, codes_of, start, step_with

from gsqflow.formats.compiled import without_cpu_kernels
from gsqflow.formats.lookup import gguf_format
from gsqflow.methods.gsq.listed import ListedCodes
from gsqflow.methods.gsq.listed_kernels import FusedListedCodes


@pytest.mark.parametrize(("name", "count"), [("iq2_xxs", 131), ("iq3_xxs", 1), ("iq3_s", 33)])
@without_cpu_kernels()
def test_the_search_matches_the_plain_one(name, count):
    grid = gguf_format(name).grid
    vectors = grid.typical_code * torch.randn(2, grid.vector, count)
    metric = torch.eye(grid.vector) + 0.2 * torch.randn(2, grid.vector, grid.vector).tril()
    fused, plain = (grid.ranked(vectors, metric, 1, each) for each in (True, False))
    # The two rank different shortlists, so the kernel's choice must be a code that costs as little.
    codes = fused[0].squeeze(1)
    costs = (metric @ (codes - vectors)).square().sum(1)
    torch.testing.assert_close(fused[1].squeeze(1), costs, atol=1e-2, rtol=1e-3)
    assert costs.sum() <= 1.02 * plain[1].sum()
    exact = torch.eye(grid.vector).expand_as(metric)
    assert torch.equal(grid.ranked(codes.float(), exact, 1, False)[0], fused[0])
    importance = torch.rand(2, grid.vector)
    errors = [grid.errors(vectors.clone(), importance, each) for each in (True, False)]
    torch.testing.assert_close(*errors, atol=1e-2, rtol=1e-3)


@pytest.mark.parametrize(("shape", "draws"), [((1, 16), 2), ((67, 32), 1)])
@pytest.mark.parametrize("name", ["iq4_nl", "iq3_s", "iq2_xs", "iq1_m"])
def test_the_kernels_train_as_the_reference(name, shape, draws):
    initial, linear = matrix(gguf_format(name).grid, shape)
    tolerances = {"weights": (1e-4, 1e-5), "momenta": (1e-3, 1e-4), "scale_momenta": (5e-5, 1e-4)}
    assert_trains_as_the_reference(initial, linear, True, draws, COOLING, **tolerances)


@pytest.mark.parametrize("shape", [(1, 16), (67, 32)])
@pytest.mark.parametrize("name", ["iq4_nl", "iq3_s", "iq2_xs", "iq1_m"])
def test_in_bfloat16_the_kernels_round_as_the_plain_path_does(name, shape):
    begun, state = start(gguf_format(name).grid, shape), torch.bfloat16
    plain, fused = (
        codes_of(kind, begun, state=state, first=FIRST) for kind in (ListedCodes, FusedListedCodes)
    )
    scales = torch.randn(shape[0]) / begun[2].spacing
    fused.momentum.copy_(plain.momentum.normal_())
    seed, gradient = 2**62, torch.randn(shape).to(state)
    noise = kernel_noise(seed, plain.logits.shape[1], FIRST)[: len(plain.logits)]
    step = step_with(FixedNoise(noise), 500, 4, 0.5, seed)
    weights = [each.sample(scales, step, state) for each in (fused, plain)]
    torch.testing.assert_close(*weights, atol=1e-4, rtol=2**-7)
    grad_scale = [each.update(gradient, scales, step, 1e-4) for each in (fused, plain)]
    torch.testing.assert_close(*grad_scale, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(fused.momentum, plain.momentum, atol=1e-3, rtol=2**-7)
    # Rounding in float32 tips about one stochastic rounding in 65,536.
    assert ((fused.logits - plain.logits).abs() > 1e-7).sum() <= 1


def test_a_share_of_the_groups_accumulates_as_it_does_in_the_whole():
    begun, scales = start(gguf_format("iq2_s").grid, (7, 16)), torch.randn(7)
    gradient, sums = torch.randn(7, 16), []
    for own in (range(7), range(4), range(4, 7)):
        codes, rows = codes_of(FusedListedCodes, begun, own), slice(own.start, own.stop)
        for seed in range(2):
            codes.accumulate(gradient[rows], scales[rows], step_with(None, seed=seed))
        codes.apply(step_with(FixedNoise(torch.empty(0, 14))), 1e-4)
        sums.append(codes.momentum)
    assert sums[0].abs().min() > 0 and torch.equal(torch.cat(sums[1:], 1), sums[0])
