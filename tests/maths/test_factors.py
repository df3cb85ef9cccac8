"""Binary factors, against plain arithmetic."""

import random

import numpy as np
import pytest
import torch

from gsqflow.formats.binary_factors import Factors, pack_signs, trainable_signs, unpack_signs
from gsqflow.formats.ranks import LEAST_RANK, factor_bytes, rank_for
from gsqflow.methods.distill.weights import LayerWeights
from gsqflow.methods.littlebit.factorization import factorize_weight


def test_signs_pack_as_numpy_packs_bits():
    source = random.Random(0)
    for _ in range(30):
        signs = torch.randn(
            source.randint(1, 3), source.randint(1, 9), source.randint(1, 70)
        ).sign()
        packed = pack_signs(signs)
        assert np.array_equal(packed, np.packbits(signs > 0, -1, "little"))
        assert torch.equal(unpack_signs(packed, signs.shape[-1]).float(), signs)


def test_the_size_is_within_a_twentieth_wherever_the_least_rank_allows():
    source, checked = random.Random(0), 0
    for _ in range(2000):
        outputs, inputs = (32 * round(2 ** source.uniform(1, 9.5)) for _ in range(2))
        bits, paths = source.uniform(0.1, 1), source.choice([1, 2])
        sizes = (
            factor_bytes(outputs, inputs, r, paths)
            for r in (rank_for(outputs, inputs, bits, paths), LEAST_RANK)
        )
        actual, least = (8 * size / (outputs * inputs) for size in sizes)
        checked += least <= bits
        assert 0.95 * bits <= actual <= bits if least <= bits else actual == least
    assert checked > 1000


def test_the_weight_is_the_formula_and_survives_packing():
    factors = factorize_weight(torch.randn(40, 72), torch.rand(72), 12, 2)
    hard = {name: tensor.float() for name, tensor in vars(factors.hardened()).items()}
    expected = sum(
        hard["rows"][n].diag()
        @ hard["left"][n].T
        @ hard["middle"][n].diag()
        @ hard["right"][n]
        @ hard["columns"][n].diag()
        for n in range(2)
    )
    packed = factors.packed()
    assert sum(tensor.nbytes for tensor in packed.values()) == factor_bytes(40, 72, 12, 2)
    torch.testing.assert_close(Factors.from_packed(packed).dequantize(), expected)


def test_the_start_fits_a_matrix_of_low_rank_and_favours_loud_inputs():
    weight, even = torch.randn(96, 16) @ torch.randn(16, 128), torch.ones(128)

    def error(power, paths):
        return (
            factorize_weight(weight, power, 16, paths).dequantize() - weight
        ).square() / weight.var()

    assert error(even, 2).mean() < 0.75 * error(even, 1).mean() < 0.75 * 0.6
    loud = torch.cat([torch.full((8,), 100.0), even[8:]])
    assert error(loud, 1)[:, :8].mean() < error(even, 1)[:, :8].mean()
    nothing = factorize_weight(torch.zeros(32, 32), torch.zeros(32), 8, 2)
    assert nothing.dequantize().abs().max() < 1e-5  # its scales have their least magnitude


@pytest.mark.parametrize(
    ("name", "stand_in"),
    [("smooth", lambda x: torch.tanh(100 * x)), ("straight", lambda x: x.clamp(-1, 1))],
)
def test_a_signs_gradient_is_that_of_its_stand_in(name, stand_in):
    latents = torch.cat([0.02 * torch.randn(50), 2 * torch.randn(50)]).requires_grad_()
    signs, gradient = trainable_signs(latents, name), torch.randn(100)
    assert torch.equal(signs, latents.sign())
    actual, expected = (
        torch.autograd.grad(y, latents, gradient)[0] for y in (signs, stand_in(latents))
    )
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def test_distilled_signs_start_as_stored_and_their_sizes_follow_the_seed():
    signs = torch.randn(2, 1, 8, 16, generator=torch.Generator().manual_seed(0)).sign()
    factors = Factors(*signs, torch.ones(1, 16), torch.ones(1, 8), torch.ones(1, 16))
    stored = {f"up_proj.{name}": tensor for name, tensor in factors.packed().items()}
    weights = LayerWeights(stored, {}, "straight")
    first, again, other = (
        torch.stack(list(weights.initial_latents(stored, seed).values())) for seed in (0, 0, 1)
    )
    assert torch.equal(first.sign(), signs) and torch.equal(other.sign(), signs)
    assert torch.equal(first, again) and not torch.equal(first, other)
