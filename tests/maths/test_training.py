import pytest
import torch

from gsqflow.kernels.cpu_linear import linear
from gsqflow.quant.block import QuantizedBlock
from gsqflow.quant.gptq import factorize, gptq
from gsqflow.quant.grid import Grid
from gsqflow.quant.loss import NormalizedError, channel_power
from gsqflow.quant.training import BlockTrainer, LinearStart, Schedule, batch_at, mean_loss

SCHEDULE = Schedule(60, 4, 2e-3, (500, 1000), (4, 0.5))


def problem(bits=2):
    """A normed linear that starts from rounding to nearest, on correlated inputs."""
    weight, gain = torch.randn(16, 64), torch.ones(64)
    inputs = torch.randn(12, 32, 8) @ torch.randn(8, 64)
    start = gptq(weight, factorize(torch.eye(64), 0.01), Grid(bits), 32, torch.float32)
    block = QuantizedBlock({"linear": start.weight}, {"norm.weight": gain})

    def objective(parameters, batch):
        for sequence in batch:
            outputs = inputs[sequence] * parameters["norm.weight"] @ parameters["linear.weight"].T
            yield (outputs - inputs[sequence] @ weight.T).square().mean() / len(batch)

    def trainer():
        linears = {"linear": LinearStart(start.unrounded, Grid(bits), 2e-4, 2e-3)}
        return BlockTrainer(block, linears, SCHEDULE, seed=1)

    return block, objective, trainer


def train(trainer, objective, until):
    while trainer.steps_done < until:
        trainer.step(objective, 8)
    return trainer


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_training_moves_everything_and_lowers_the_held_out_loss(bits):
    start, objective, trainer = problem(bits)
    trained = train(trainer(), objective, 60).result()
    held_out = range(8, 12)
    assert mean_loss(objective, trained, held_out) < 0.5 * mean_loss(objective, start, held_out)
    for name, tensor in trained.tensors().items():
        assert not torch.equal(tensor, start.tensors()[name]), name


def test_the_scales_get_the_gradient_that_autograd_gives():
    start, _, trainer = problem()
    direction, seen = torch.randn(16, 64), {}

    def objective(parameters, _batch):
        seen["weight"] = parameters["linear.weight"].detach().clone()
        yield (parameters["linear.weight"] * direction).sum()

    state = train(trainer(), objective, 1).state()
    scales = start.linears["linear"].scales.clone().requires_grad_()
    soft = seen["weight"] / scales.detach().repeat_interleave(32, 1)
    (soft * scales.repeat_interleave(32, 1) * direction).sum().backward()
    torch.testing.assert_close(state["linear.momentum"], 0.05 * scales.grad)


def test_a_restored_trainer_ends_in_the_same_state():
    _, objective, trainer = problem(3)
    resumed = trainer()
    resumed.restore(train(trainer(), objective, 7).state())
    expected = train(trainer(), objective, 15).state()
    torch.testing.assert_close(train(resumed, objective, 15).state(), expected, rtol=0, atol=0)


def test_the_schedule_runs_from_end_to_end():
    assert SCHEDULE.at(0) == (500, 4, 1)
    assert SCHEDULE.at(59) == pytest.approx((1000, 0.5, 0.1))


@pytest.mark.parametrize("batch", [1, 3, 7, 16])
def test_each_epoch_is_a_fresh_shuffle(batch):
    order = [sequence for step in range(21) for sequence in batch_at(step, batch, 7, seed=0)]
    epochs = [order[start : start + 7] for start in range(0, 21 * batch, 7)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert epochs[0] != epochs[1]


def test_the_loss_matches_its_definition():
    targets, outputs = torch.randn(4, 5, 6) * torch.arange(1, 7), torch.randn(4, 5, 6)
    power = targets.square().mean(-1, keepdim=True)
    channel_rms = (targets / power.sqrt()).square().mean((0, 1)).sqrt()
    expected = ((outputs - targets) ** 2 / power / channel_rms).mean()
    torch.testing.assert_close(
        NormalizedError(map(channel_power, targets.split(3)))(outputs, targets), expected
    )


@pytest.mark.parametrize("shape", [(1, 1, 32), (2, 9, 33), (3, 100, 64)])
@pytest.mark.parametrize("outputs", [1, 7, 200])
def test_the_cpu_linear_matches_torch(shape, outputs):
    sizes = shape, (outputs, shape[-1]), (outputs,)
    arguments = [torch.randn(size, requires_grad=True) for size in sizes]
    upstream = torch.randn(*shape[:-1], outputs)
    ours, theirs = linear(*arguments), torch.nn.functional.linear(*arguments)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    with torch.no_grad():
        for _ in range(2):  # the second call meets a repacked weight
            torch.testing.assert_close(linear(*arguments), theirs, atol=1e-4, rtol=1e-4)
    gradients = [torch.autograd.grad(result, arguments, upstream) for result in (ours, theirs)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
