import subprocess
import sys

import pytest
import torch
from lion_pytorch import Lion
from support.oracles import CODES
from support.steps import codes_of, distance_from_gumbel, start, step_with

from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.noise import GumbelNoise
from gsqflow.methods.gsq.sampler import PlainCodes
from gsqflow.training.lion import LionParameter, lion_step, round_stochastically

CPU = torch.device("cpu")
ONES = torch.ones(7)


@pytest.mark.parametrize(("bits", "shifts"), [("ternary", 1), (2, 1), (3, 1), (4, 1), (3, 2)])
def test_logits_start_by_each_candidates_distance_from_the_unrounded_value(bits, shifts):
    codes, unrounded, grid = start(UniformGrid(bits))
    if bits in ("ternary", 2):
        candidates = torch.tensor(CODES[bits])[:, None].expand(-1, codes.numel())
    else:
        candidates = codes.flatten() + torch.arange(-shifts, shifts + 1)[:, None]
    valid = (candidates >= grid.low) & (candidates <= grid.high)
    logits = -0.03 * (candidates.double() - unrounded.flatten()) ** 2
    logits = (logits - logits.where(valid, torch.nan).nanmean(0)).where(valid, -torch.inf)
    (ours,) = initial_logits(codes, Unrounded(unrounded), grid, Prior(shifts=shifts), slice(None))
    torch.testing.assert_close(ours.values, logits.float(), atol=1e-7, rtol=1e-5)
    for place, expected in enumerate(candidates):
        assert torch.equal(ours.candidates.pick(torch.full_like(expected, place)), expected.float())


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
