"""The Triton kernels against the reference and the plain path, in Triton's interpreter."""

import pytest
import torch
import triton
import triton.language as tl
from support.kernel_noise import kernel_noise
from support.profiles import change_cpu_profile
from support.reference import COOLING, FIRST, WARM, assert_trains_as_the_reference, matrix
from support.steps import FixedNoise, codes_of, distance_from_gumbel, start, step_with

from gsqflow.formats.grid import UniformGrid
from gsqflow.methods.gsq.kernels import FusedCodes, tile, update_kernel
from gsqflow.methods.gsq.sampler import PlainCodes

SHAPES = [(1, 1), (7, 33), (5, 96), (21, 32), (9, 64), (5, 128), (3, 384)]
GRIDS = [(1, 1), ("ternary", 1), (2, 1), (3, 1), (4, 1), (3, 2), (3, "nearest")]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("bits", "shifts"), GRIDS)
def test_the_kernels_train_as_the_reference(bits, shifts, shape):
    initial, linear = matrix(UniformGrid(bits), shape, shifts=shifts)
    tolerances = {"weights": (1e-4, 1e-5), "momenta": (1e-3, 1e-4)}
    assert_trains_as_the_reference(initial, linear, fused=True, steps=COOLING, **tolerances)


@pytest.mark.parametrize(("bits", "prior"), [(3, {"shifts": 2}), ("ternary", {"factored": True})])
def test_the_kernels_accumulate_as_the_reference(bits, prior):
    initial, linear = matrix(UniformGrid(bits), (5, 96), **prior)
    tolerances = {"weights": (1e-4, 1e-5), "momenta": (1e-4, 1e-4)}
    assert_trains_as_the_reference(initial, linear, True, draws=3, steps=WARM[:1], **tolerances)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("bits", "shifts"), GRIDS)
def test_in_bfloat16_the_kernels_round_as_the_plain_path_does(bits, shifts, shape):
    begun, state = start(UniformGrid(bits), shape), torch.bfloat16
    plain, fused = (
        codes_of(kind, begun, state=state, first=FIRST, shifts=shifts)
        for kind in (PlainCodes, FusedCodes)
    )
    scales = torch.randn(shape[0])
    plain.momentum.normal_()
    for kappa, tau, lr_fraction in COOLING:
        fused.logits.copy_(plain.logits)
        fused.momentum.copy_(plain.momentum)
        seed, gradient = 2**62 + kappa, torch.randn(shape).to(state)
        noise = kernel_noise(seed, gradient.numel(), FIRST)[: len(plain.logits)]
        step = step_with(FixedNoise(noise), kappa, tau, lr_fraction, seed)
        weights = [each.sample(scales, step, state) for each in (fused, plain)]
        torch.testing.assert_close(*weights, atol=1e-4, rtol=2**-7)
        grad_scale = [each.update(gradient, scales, step, 1e-4) for each in (fused, plain)]
        torch.testing.assert_close(*grad_scale, atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(fused.momentum, plain.momentum, atol=1e-3, rtol=2**-7)
        # Rounding in float32 tips about one stochastic rounding in 65,536.
        assert (fused.logits != plain.logits).sum() <= 1


@pytest.mark.parametrize("kind", [PlainCodes, FusedCodes])
def test_a_share_of_the_groups_gets_the_weights_that_it_gets_in_the_whole(kind, monkeypatch):
    change_cpu_profile(monkeypatch, weights_per_chunk=50)
    begun, scales, noise = start(UniformGrid(3), (7, 32)), torch.randn(7), torch.randn(3, 7 * 32)
    whole, *parts = (
        codes_of(kind, begun, own).sample(
            scales[own.start : own.stop], step_with(FixedNoise(noise)), torch.float32
        )
        for own in (range(7), range(4), range(4, 7), range(7, 7))
    )
    torch.testing.assert_close(torch.cat(parts), whole)


def test_the_noise_is_standard_gumbel_and_independent():
    count, seed = 1 << 16, 2**40 + 1
    noise = kernel_noise(seed, count + 1)
    assert max(map(distance_from_gumbel, (noise, *noise))) < 1.95
    others = [
        noise[:, 1:],  # the next weight
        kernel_noise(seed + 1, count),
        kernel_noise(seed + 2**32, count),
        kernel_noise(seed, count, first=2**32),
    ]
    correlations = torch.cat([noise[:, :-1], *others]).corrcoef() - torch.eye(25)
    assert correlations.abs().max() < 4.5 / count**0.5


def test_small_steps_add_up_in_bfloat16():
    codes = codes_of(FusedCodes, start(UniformGrid(2), (8, 128)), state=torch.bfloat16)
    codes.logits.fill_(0.25)  # where bfloat16's spacing is ten to twenty such steps
    codes.momentum.fill_(1.0)
    for seed in range(20):
        codes.update(torch.zeros(8, 128), torch.ones(8), step_with(None, seed=seed), 1e-4)
    assert 0.25 - codes.logits.float().mean() == pytest.approx(20 * 1.25e-4, rel=0.05)


@triton.jit
def _tile_kernel(indexes, program, count):
    _, index, inside = tile(tl.load(program), count, 4, 2)
    tl.store(indexes + tl.arange(0, 2)[:, None] * 4 + tl.arange(0, 4)[None, :], index, inside)


def test_a_programs_indexes_go_past_32_bits():
    indexes = torch.zeros(8, dtype=torch.long)
    _tile_kernel[(1,)](indexes, torch.tensor([2**30], dtype=torch.int32), 2**33 + 5)
    assert indexes.tolist() == [2**33 + n for n in range(5)] + 3 * [0]


def test_logits_past_32_bits_are_read_and_written(tmp_path):
    """One program runs on a matrix of 2^30 weights, whose state lies in a sparse file."""
    count, small = 2**30, codes_of(FusedCodes, start(UniformGrid(2), (4, 128)))
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(32 * count)
    logits, momenta = torch.from_file(str(tmp_path / "sparse"), True, 8 * count).view(2, 4, count)
    logits[:, :512] = small.logits
    step, gradient, scales = step_with(None), torch.randn(4, 128), torch.randn(4)
    update_kernel[(1,)](
        *(torch.empty(4), gradient, momenta, 1e-4, logits, logits, scales, step.values, step.seed),
        *(0, count, 1, 4, -2, 1, False, 128, 4, 0.9, 0.95, 1.0),
    )
    small.update(gradient, scales, step, 1e-4)
    assert torch.equal(logits[:, :512], small.logits) and torch.equal(
        momenta[:, :512], small.momentum
    )
    (tmp_path / "sparse").unlink()
