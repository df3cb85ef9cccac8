import pytest
import torch
from support.oracles import CODES, nearest

from gsqflow.activations.hessian import InputStatistics
from gsqflow.config.recipe import Gptq
from gsqflow.formats.grid import UniformGrid
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq.inverse_hessian import (
    InverseHessian,
    correct_drift,
    invert_hessian,
    pull_of,
)
from gsqflow.methods.gptq.scale_search import search_scales
from gsqflow.methods.gptq.solver import Solver, gptq, with_random_codes

CPU = torch.device("cpu")


def correlated(tokens, width):
    mixing = torch.eye(width) + 0.1 * torch.randn(width, width)
    return torch.randn(tokens, width) @ mixing * (0.5 + torch.rand(width))


def damped(hessian):
    return hessian.double() + 0.01 * hessian.diagonal().mean() * torch.eye(len(hessian))


def naive_gptq(weight, hessian, scales, grid):
    """One column at a time with an explicit inverse: no Cholesky factor, no blocks."""
    weight, inverse = weight.double().clone(), damped(hessian).inverse()
    scales = scales.double().repeat_interleave(weight.shape[1] // scales.shape[1], dim=1)
    codes = torch.zeros_like(weight)
    for j in hessian.diagonal().argsort(descending=True).tolist():
        codes[:, j] = nearest(weight[:, j] / scales[:, j], grid.bits)
        error = weight[:, j] - codes[:, j] * scales[:, j]
        weight -= torch.outer(error, inverse[j]) / inverse[j, j]
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    return codes.to(torch.int8)


@pytest.mark.parametrize("bits", CODES)
def test_blocked_gptq_matches_the_naive_one(bits):
    weight, inputs = torch.randn(12, 288), correlated(1000, 288)
    hessian, grid = inputs.T @ inputs, UniformGrid(bits)
    result = gptq(
        weight, invert_hessian(hessian, 0.01), Uniform(grid, 32, torch.bfloat16), Solver(Gptq())
    )
    assert torch.equal(result.weight.codes, naive_gptq(weight, hessian, result.weight.scales, grid))
    assert (result.unrounded - result.weight.codes).abs().max() <= (1 if bits == 1 else 0.5)


def test_scale_search_matches_brute_force():
    weight, importance, grid = torch.randn(5, 64), torch.rand(64), UniformGrid(2)
    scales = search_scales(weight, importance, Uniform(grid, 32, torch.float32), "weighted")
    assert (scales < 0).any() and (scales > 0).any()
    for row, group in [(row, group) for row in range(5) for group in range(2)]:
        values, weights = weight[row].view(2, 32)[group], importance.view(2, 32)[group]
        tried = [
            sign * (1 - 0.79 * step / 39) * 2 * values.abs().max() / 3
            for sign in (1, -1)
            for step in range(40)
        ]
        errors = [(((values / s).round().clamp(-2, 1) * s - values) ** 2 @ weights) for s in tried]
        torch.testing.assert_close(scales[row, group], tried[errors.index(min(errors))])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_zero_and_tiny_groups_get_usable_scales(dtype):
    weight, inputs = torch.randn(4, 64), correlated(200, 64)
    weight[0, :32], weight[1] = 0, 1e-12 * weight[1]
    result = gptq(
        weight,
        invert_hessian(inputs.T @ inputs, 0.01),
        Uniform(UniformGrid(3), 32, dtype),
        Solver(Gptq()),
    )
    assert result.weight.scales.ne(0).all() and result.unrounded.isfinite().all()
    assert result.weight.dequantize()[0, :32].abs().max() < 1e-6


def test_an_indefinite_hessian_is_damped_more():
    hessian = torch.eye(32)
    hessian[0, 0] = -0.05
    assert invert_hessian(hessian, 0.01).damping == pytest.approx(0.1)


def test_an_empty_hessian_means_rounding_to_nearest():
    weight, inverse = torch.randn(4, 32), invert_hessian(torch.zeros(32, 32), 0.01)
    result = gptq(
        weight, inverse, Uniform(UniformGrid(3), 32, torch.float32), Solver(Gptq())
    ).weight
    assert inverse.damping is None
    assert torch.equal(result.codes, (weight / result.scales).round().clamp(-4, 3).to(torch.int8))


def test_full_drift_correction_is_the_least_squares_fit():
    original, weight = correlated(500, 32), torch.randn(6, 32)
    quantized = original + 0.3 * torch.randn_like(original)
    inverse = invert_hessian(quantized.T @ quantized, 1e-9)
    pull = pull_of(weight, (original - quantized).T @ quantized)
    corrected = correct_drift(weight, pull, inverse, 1.0)
    expected = torch.linalg.lstsq(quantized, original @ weight.T).solution.T
    torch.testing.assert_close(corrected, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("width", [5, 37, 96])
def test_statistics_match_their_definition(width):
    original = torch.randn(3, 11, width)
    quantized = original + 0.1 * torch.randn_like(original)
    quantized[0, 0] *= 1000
    original[1, 0] *= 1000
    statistics = InputStatistics(width, CPU)
    statistics.add(quantized, original, shares := torch.rand(3, 11))
    norms = torch.stack([quantized, original]).norm(dim=-1)
    limits = (norms.median(-1, keepdim=True).values / norms).clamp(max=1) ** 2 / 33
    hessian = torch.einsum("st,sti,stj->ij", shares * limits[0], quantized, quantized)
    drift = torch.einsum("st,sti,stj->ij", shares * limits.amin(0), original - quantized, quantized)
    torch.testing.assert_close(statistics.hessian, hessian)
    torch.testing.assert_close(statistics.drift, drift)


def paper_scales(group, bits):
    """The best of 80 shrink factors in both signs, by the error to the power of 2.4."""
    widest = 2 * group.abs().amax(1, keepdim=True) / (CODES[bits][-1] - CODES[bits][0])
    tried = torch.stack([sign * (1 - n / 100) * widest for sign in (1, -1) for n in range(80)])
    errors = ((nearest(group / tried, bits) * tried - group).abs() ** 2.4).sum(-1)
    return tried[errors.argmin(0), range(len(group)), 0]


@pytest.mark.parametrize("bits", ["ternary", 2, 3])
def test_the_papers_gptq_searches_each_group_as_the_earlier_columns_left_it(bits):
    weight, inputs = torch.randn(6, 384), correlated(1000, 384)
    hessian, solver = inputs.T @ inputs, Solver(Gptq(scale_search="paper", order="column"))
    in_order = invert_hessian(hessian, 0.01, by_importance=False)
    result = gptq(weight, in_order, Uniform(UniformGrid(bits), 128, torch.float32), solver)

    left, inverse, expected = weight.double(), damped(hessian).inverse(), torch.empty(6, 384)
    for j in range(384):
        if j % 128 == 0:
            scales = paper_scales(left[:, j : j + 128], bits)
        expected[:, j] = nearest(left[:, j] / scales, bits) * scales
        left = left - torch.outer(left[:, j] - expected[:, j], inverse[j]) / inverse[j, j]
        inverse = inverse - torch.outer(inverse[:, j], inverse[j]) / inverse[j, j]
    torch.testing.assert_close(result.weight.dequantize(), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("size", [64, 2048])
def test_a_one_bit_scale_is_near_the_mean_magnitude_even_beside_an_outlier(size):
    weight = torch.randn(9, size)
    weight[:, 0] = 12
    scheme = Uniform(UniformGrid(1), size, torch.float32)
    scales = search_scales(weight, torch.ones(size), scheme, "weighted")
    torch.testing.assert_close(scales[:, 0], weight.abs().mean(1), rtol=0.03, atol=0)


@pytest.mark.parametrize("bits", CODES)
def test_positive_scales_and_random_codes(bits):
    weight, scheme = (
        torch.randn(64, 256),
        Uniform(UniformGrid(bits), 32, torch.bfloat16, signed=False),
    )
    start = gptq(weight, InverseHessian.identity(256, CPU), scheme, Solver(Gptq()))
    assert (start.weight.scales > 0).all()
    drawn = with_random_codes(start, scheme.grid, seed=1)
    codes, counts = drawn.weight.codes.unique(return_counts=True)
    assert codes.tolist() == CODES[bits] and counts.min() > 0.8 * counts.max()
    assert torch.equal(nearest(drawn.unrounded, bits), drawn.weight.codes.float())


def test_with_the_lag_the_fit_is_to_the_original_residual_stream():
    inputs, weight, lag = correlated(500, 32), torch.randn(6, 32), torch.randn(500, 6)
    inverse = invert_hessian(inputs.T @ inputs, 1e-9)
    pull = pull_of(weight, torch.zeros(32, 32), lag.T @ inputs)
    corrected = correct_drift(weight, pull, inverse, 1.0)
    expected = torch.linalg.lstsq(inputs, inputs @ weight.T + lag).solution.T
    torch.testing.assert_close(corrected, expected, atol=1e-3, rtol=1e-3)
