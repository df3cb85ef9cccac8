"""The Gumbel step in autograd, and the hand-written gradients in PyTorch against it."""

from dataclasses import replace

import pytest
import torch
from support.profiles import change_cpu_profile
from support.reference import assert_trains_as_the_reference, matrix
from support.steps import FixedNoise, step_with

from gsqflow.formats.grid import UniformGrid
from gsqflow.formats.lookup import gguf_format
from gsqflow.formats.table import TRAINABLE
from gsqflow.methods.gsq.reference import ReferenceLinear, soft_codes
from gsqflow.methods.gsq.sampler import relax
from gsqflow.methods.gsq.trained_linear import Engine

CODEBOOKS = [name for name in TRAINABLE if gguf_format(name).grid.vector > 1]


@pytest.fixture(autouse=True)
def _several_chunks(monkeypatch):
    change_cpu_profile(monkeypatch, weights_per_chunk=50)


def test_soft_codes_are_those_of_torchs_gumbel_softmax():
    logits, candidates = 0.002 * torch.randn(4, 500), torch.randn(4, 500, 8)
    torch.manual_seed(1)
    probabilities = torch.nn.functional.gumbel_softmax(500 * logits, tau=4, dim=0)
    torch.manual_seed(1)
    noise = -torch.empty_like(logits).exponential_().log()
    expected = torch.einsum("cv,cvw->vw", probabilities, candidates).flatten()
    torch.testing.assert_close(soft_codes(logits, candidates, noise, 500, 4), expected)


@pytest.mark.parametrize("bits", [1, "ternary"])
def test_two_opposite_logits_are_the_papers_single_one(bits):
    """A sign is `2 sigmoid((2 kappa l + n) / tau) - 1`. A ternary code is a mask times one."""
    initial, linear = matrix(UniformGrid(bits), random=True, factored=True)
    reference = ReferenceLinear(initial, replace(linear, scale_lr=0.0), Engine())
    for _ in range(5):
        lower, upper = torch.stack(reference.logits, 1).detach()
        torch.testing.assert_close(lower, -upper, atol=1e-9, rtol=1e-5)
        noise = torch.randn(2, upper.numel())
        probabilities = ((2 * 100 * upper + (noise[1] - noise[0]).view_as(upper)) / 4).sigmoid()
        soft = (2 * probabilities[-1] - 1) * (probabilities[0] if bits == "ternary" else 1)
        step = step_with(FixedNoise(noise))
        expected = soft.view(initial.shape) * initial.scales
        torch.testing.assert_close(reference.sample(step).detach(), expected)
        reference.update(torch.randn(initial.shape), step, 1.0)


@pytest.mark.parametrize(("kappa", "tau"), [(500, 4), (1000, 0.5)])
def test_derivatives_match_in_float64(kappa, tau):
    logits = (0.002 * torch.randn(4, 500, dtype=torch.float64)).requires_grad_()
    noise = torch.randn(4, 500, dtype=torch.float64)
    candidates = torch.tensor([-2.0, -1, 0, 1], dtype=torch.float64)
    expected = soft_codes(logits, candidates.view(4, 1, 1), noise, kappa, tau)
    expected.sum().backward()
    soft, derivatives = relax(logits.detach(), candidates, noise, kappa, tau)
    torch.testing.assert_close(soft, expected.detach())
    torch.testing.assert_close(derivatives, logits.grad)


@pytest.mark.parametrize("draws", [1, 2])
@pytest.mark.parametrize(
    ("bits", "prior"),
    [
        (1, {"random": True}),
        ("ternary", {}),
        ("ternary", {"random": True, "factored": True}),
        (2, {}),
        (3, {}),
        (4, {}),
        (3, {"shifts": 2}),
        (3, {"shifts": "nearest"}),
    ],
    ids=str,
)
def test_evenly_spaced_candidates_and_pairs_train_as_the_reference(bits, prior, draws):
    assert_trains_as_the_reference(*matrix(UniformGrid(bits), **prior), draws=draws)


@pytest.mark.parametrize("draws", [1, 2])
@pytest.mark.parametrize("name", ["iq4_nl", *CODEBOOKS])
def test_listed_candidates_train_as_the_reference(name, draws):
    assert_trains_as_the_reference(*matrix(gguf_format(name).grid, (5, 32)), draws=draws)


@pytest.mark.parametrize("relative", [False, True])
def test_scales_that_must_stay_positive_train_as_the_reference(relative):
    initial, linear = matrix(UniformGrid(2))
    linear = replace(linear, scale_lr=0.4, relative=relative, signed=False)
    assert_trains_as_the_reference(replace(initial, scales=initial.scales.abs()), linear)


@pytest.mark.parametrize("draws", [1, 2])
def test_biases_train_as_the_reference(draws):
    initial, linear = matrix(UniformGrid(3))
    scales = initial.scales.abs()
    affine = replace(initial, scales=scales, min_scales=3.3 * scales, lift=torch.tensor(4.0))
    assert_trains_as_the_reference(affine, replace(linear, biases=True), draws=draws)
