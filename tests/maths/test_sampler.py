import subprocess
import sys

import pytest
import torch
from lion_pytorch import Lion
from support.oracles import CODES
from support.profiles import change_cpu_profile
from support.steps import FixedNoise, codes_of, distance_from_gumbel, start, step_with

from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.methods.gsq.sampler import PlainCodes, relax
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit, TrainedLinear
from gsqflow.training.lion import LionParameter, lion_step, round_stochastically

CPU = torch.device("cpu")
ONES = torch.ones(7)


@pytest.mark.parametrize(("kappa", "tau"), [(500, 4), (1000, 0.5)])
def test_derivatives_match_autograd_in_float64(kappa, tau):
    logits = (0.002 * torch.randn(4, 500, dtype=torch.float64)).requires_grad_()
    noise = torch.randn(4, 500, dtype=torch.float64)
    candidates = torch.tensor([-2.0, -1, 0, 1], dtype=torch.float64)
    expected = (((kappa * logits + noise) / tau).softmax(0) * candidates[:, None]).sum(0)
    expected.sum().backward()
    soft, derivatives = relax(logits.detach(), candidates, noise, kappa, tau)
    torch.testing.assert_close(soft, expected.detach())
    torch.testing.assert_close(derivatives, logits.grad)


@pytest.mark.parametrize(("bits", "shifts"), [("ternary", 1), (2, 1), (3, 1), (4, 1), (3, 2)])
def test_chunked_training_matches_autograd_and_lion_pytorch(bits, shifts, monkeypatch):
    change_cpu_profile(monkeypatch, weights_per_chunk=50)
    codes, unrounded, grid = start(UniformGrid(bits))
    ours = codes_of(PlainCodes, (codes, unrounded, grid), shifts=shifts)

    if bits in ("ternary", 2):
        candidates = torch.tensor(CODES[bits])[:, None].expand(-1, codes.numel()).double()
    else:
        candidates = codes.flatten() + torch.arange(-shifts, shifts + 1).double()[:, None]
    valid = (candidates >= grid.low) & (candidates <= grid.high)
    logits = -0.03 * (candidates - unrounded.flatten()) ** 2
    logits = (logits - logits.where(valid, torch.nan).nanmean(0)).requires_grad_()
    optimizer = Lion([logits], lr=1e-4, betas=(0.9, 0.95), weight_decay=1.0)

    for _ in range(5):
        noise, upstream = torch.randn(logits.shape), torch.randn(codes.shape)
        scores = ((100 * logits + noise) / 4).masked_fill(~valid, -torch.inf)
        expected = (scores.softmax(0) * candidates).sum(0).view(codes.shape)
        optimizer.zero_grad()
        (expected * upstream).sum().backward()
        optimizer.step()
        step = step_with(FixedNoise(noise))
        torch.testing.assert_close(ours.sample(ONES, step, torch.float32), expected.float())
        ours.update(upstream, ONES, step, 1e-4)
    torch.testing.assert_close(ours.logits[valid], logits[valid].float(), atol=1e-7, rtol=1e-5)
    momentum = optimizer.state[logits]["exp_avg"].float()
    torch.testing.assert_close(ours.momentum, momentum, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("bits", CODES)
def test_codes_start_at_gptq_and_never_leave_the_grid(bits):
    codes, unrounded, grid = start(UniformGrid(bits))
    trained = codes_of(PlainCodes, (codes, unrounded, grid))
    assert torch.equal(trained.hard(), codes)
    outward = (codes if bits == 1 else -(codes + 0.5)).float().sign()
    for number in range(30):
        step = step_with(GumbelNoise(number, CPU))
        trained.sample(ONES, step, torch.float32)
        trained.update(outward, ONES, step, 1e-2)
    assert not torch.equal(trained.hard(), codes)
    assert (trained.hard().min(), trained.hard().max()) == (grid.low, grid.high)
    assert set(trained.hard().unique().tolist()) <= set(CODES[bits])


def test_a_weights_noise_is_independent_between_candidates_chunks_and_steps():
    shape, draws = torch.Size((3, 1000)), []
    for step in range(2000):
        noise = GumbelNoise(step, CPU)
        draws.append(torch.cat([noise.draw(shape)[:, 7], noise.draw(shape)[:, 7]]))
    series = torch.stack(draws)
    with_next_step = torch.cat([series[:-1], series[1:]], dim=1)
    assert (with_next_step.T.corrcoef() - torch.eye(12)).abs().max() < 0.1


def test_noise_is_standard_gumbel_and_seeded():
    shape = torch.Size([3, 100_001])
    noise = GumbelNoise(1, CPU).draw(shape)
    assert distance_from_gumbel(noise) < 1.95
    assert torch.equal(noise, GumbelNoise(1, CPU).draw(shape))
    assert not torch.equal(noise, GumbelNoise(2, CPU).draw(shape))


def test_lion_matches_lion_pytorch():
    ours, momentum = torch.randn(200), torch.zeros(200)
    theirs = ours.clone().requires_grad_()
    optimizer = Lion([theirs], lr=0.01, betas=(0.9, 0.95), weight_decay=0.5)
    for _ in range(20):
        theirs.grad = torch.randn(200)
        optimizer.step()
        lion_step(ours, momentum, theirs.grad, 0.01, 0.5)
    torch.testing.assert_close(ours, theirs.detach())


def test_relative_steps_scale_with_the_starting_magnitude():
    parameter = LionParameter(torch.tensor([2.0, -4.0]))
    for _ in range(2):
        parameter.update(torch.tensor([1.0, 1.0]), 0.1)
    torch.testing.assert_close(parameter.value, torch.tensor([1.6, -4.8]))


@pytest.mark.parametrize("value", [0.25 + 1e-4, -0.25 + 1e-5, 3e-3])
def test_stochastic_rounding_has_no_bias(value):
    noise = GumbelNoise(0, CPU).draw(torch.Size([400_000]))
    rounded = round_stochastically(torch.full_like(noise, value), noise).double()
    assert len(rounded.unique()) == 2
    assert abs(rounded.mean() - value) < 4 * rounded.std() / len(rounded) ** 0.5
    assert round_stochastically(torch.full_like(noise, -torch.inf), noise).eq(-torch.inf).all()


def test_absolute_steps_and_values_that_stay_positive():
    parameter = LionParameter(torch.tensor([2.0, 0.15]), relative=False, positive=True)
    for _ in range(2):
        parameter.update(torch.tensor([1.0, 1.0]), 0.1)
    torch.testing.assert_close(parameter.value, torch.tensor([1.8, 0.0015]))


@pytest.mark.parametrize("bits", [1, "ternary"])
def test_binary_factors_train_as_the_papers_single_logits(bits):
    """A sign is `2 sigmoid((2 kappa l + n) / tau) - 1`. A ternary code is a mask times one."""
    codes, unrounded, grid = start(UniformGrid(bits))
    scales, prior = torch.rand(7, 1) + 0.5, Prior(random=True, factored=True)
    begin = LinearInit(Unrounded(unrounded), grid, 1e-4, 0.0, prior)
    ours = TrainedLinear(QuantizedWeight(codes, scales), begin, Engine(), 0)

    def single_logits():
        planes = [each.gather() for name, each in ours.state().items() if name.endswith("logits")]
        assert all(torch.allclose(each[0], -each[1], atol=1e-9) for each in planes)
        return torch.stack([each[1] for each in planes]).double()

    logits = single_logits().requires_grad_()
    optimizer = Lion([logits], lr=1e-4, betas=(0.9, 0.95), weight_decay=1.0)
    for _ in range(5):
        noise, upstream = torch.randn(2, logits.numel()), torch.randn(codes.shape)
        probabilities = ((2 * 100 * logits + (noise[1] - noise[0]).view_as(logits)) / 4).sigmoid()
        soft = (2 * probabilities[-1] - 1) * (probabilities[0] if bits == "ternary" else 1)
        expected = soft.view(codes.shape) * scales
        optimizer.zero_grad()
        (expected * upstream).sum().backward()
        optimizer.step()
        step = step_with(FixedNoise(noise))
        torch.testing.assert_close(ours.sample(step), expected.float())
        ours.update(upstream, step, 1.0)
    torch.testing.assert_close(single_logits(), logits.detach(), atol=1e-7, rtol=1e-5)
    hard = logits[-1].sign() * (logits[0] > 0 if bits == "ternary" else 1)
    assert torch.equal(ours.result().codes.flatten(), hard.to(torch.int8))


@pytest.mark.parametrize(("bits", "strength"), [(1, 6), ("ternary", 3), (2, 6), (4, 6)])
def test_the_papers_logits_are_a_hundredth_of_noise_plus_the_prior(bits, strength):
    codes, unrounded, grid = (
        x.flatten() if torch.is_tensor(x) else x for x in start(UniformGrid(bits), (99, 99))
    )
    prior = Prior(random=True, shifts=2, factored=True)
    found = initial_logits(codes, Unrounded(unrounded), grid, prior, slice(None))
    if bits in (1, "ternary"):
        values = torch.stack([each.values[1] for each in found])
        expected = torch.stack([2.0 * codes.abs() - 1, unrounded.sign()][-len(found) :])
    else:
        values, candidates = found[0].values, torch.arange(-2.0, 2 + (bits > 2))[:, None]
        reached = candidates + (codes if bits > 2 else 0 * codes)
        assert torch.equal(values.isfinite(), (reached >= grid.low) & (reached <= grid.high))
        expected = (-((reached - codes) ** 2) / 2).where(values.isfinite(), torch.nan)
        expected -= expected.nanmean(0)
    noise = (100 * values - strength * expected)[values.isfinite()]
    assert abs(noise.mean()) < 0.04 and abs(noise.std() - 1) < 0.03
    share = initial_logits(codes, Unrounded(unrounded), grid, prior, slice(99, 198))
    torch.testing.assert_close(share[-1].values, found[-1].values[:, 99:198])


def test_no_thread_of_a_job_computes_with_subnormal_numbers():
    """In a process of its own, since threads keep the mode that they were started in."""
    script = """
import torch
from gsqflow.device import set_cpu_precision
torch.set_num_threads(2)
set_cpu_precision("float32")
print(int((torch.full((1 << 20,), 1e-30) * 1e-10).view(torch.int32).count_nonzero()))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "0"
