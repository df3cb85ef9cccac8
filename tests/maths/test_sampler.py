import pytest
import torch
from lion_pytorch import Lion
from support.steps import FixedNoise, distance_from_gumbel, start, step_with

from gsqflow.quant import chunks
from gsqflow.quant.grid import Grid
from gsqflow.quant.lion import RelativeParameter, lion_step, round_stochastically
from gsqflow.quant.noise import GumbelNoise
from gsqflow.quant.sampler import PlainCodes, relax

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


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_chunked_training_matches_autograd_and_lion_pytorch(bits, monkeypatch):
    monkeypatch.setitem(chunks.WEIGHTS_PER_CHUNK, "cpu", 50)
    codes, unrounded, grid = start(Grid(bits))
    ours = PlainCodes(codes, unrounded, grid)

    if bits == 2:
        candidates = torch.arange(-2.0, 2)[:, None].expand(4, codes.numel()).double()
    else:
        candidates = codes.flatten() + torch.tensor([-1.0, 0, 1]).double()[:, None]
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


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_codes_start_at_gptq_and_never_leave_the_grid(bits):
    codes, unrounded, grid = start(Grid(bits))
    trained = PlainCodes(codes, unrounded, grid)
    assert torch.equal(trained.hard(), codes)
    outward = -(codes + 0.5).sign()
    for number in range(30):
        step = step_with(GumbelNoise(number, CPU))
        trained.sample(ONES, step, torch.float32)
        trained.update(outward, ONES, step, 1e-2)
    assert not torch.equal(trained.hard(), codes)
    assert (trained.hard().min(), trained.hard().max()) == (grid.low, grid.high)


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
    parameter = RelativeParameter(torch.tensor([2.0, -4.0]))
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
