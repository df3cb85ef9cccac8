from dataclasses import replace
from itertools import product

import pytest
import torch
from support.steps import needs_triton

from gsqflow.activations.power import channel_power
from gsqflow.config.recipe import Gptq, Gumbel
from gsqflow.device import even_size
from gsqflow.formats.block import QuantizedBlock
from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq.inverse_hessian import invert_hessian
from gsqflow.methods.gptq.solver import Solver, gptq
from gsqflow.methods.gsq.logits import Prior
from gsqflow.methods.gsq.reference import ReferenceLinear
from gsqflow.methods.gsq.step import annealed
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit
from gsqflow.methods.gsq.trainer import BlockTrainer
from gsqflow.models.cpu_linear import linear
from gsqflow.process_group import ProcessGroup
from gsqflow.training.layer import LayerProblem, train_and_keep_best
from gsqflow.training.loss import error_named
from gsqflow.training.objectives.base import mean_loss
from gsqflow.training.runtime import Runtime
from gsqflow.training.schedule import Schedule, batch_at


def scheduled(draws=1, batch=4, **changes):
    usual = {"steps": 60, "scale_rate": 2e-3, "kappa": (500, 1000), "tau": (4, 0.5)}
    gumbel = Gumbel(batch=batch, noise_batch=batch // draws, **usual | changes)
    return Schedule(gumbel, sequences=8, seed=1)


SCHEDULE = scheduled()
FUSED = {"fused": True, "state": torch.bfloat16}


class Toy:
    """A normed linear that starts from rounding to nearest, on correlated inputs."""

    is_static = True

    def __init__(self, bits=2, micro_batch=1):
        self.weight, self.micro_batch = torch.randn(16, 64), micro_batch
        self.inputs = torch.randn(12, 32, 8) @ torch.randn(8, 64)
        start = gptq(
            self.weight,
            invert_hessian(torch.eye(64), 0.01),
            Uniform(UniformGrid(bits), 32, torch.float32),
            Solver(Gptq()),
        )
        self.start = QuantizedBlock({"linear": start.weight}, {"norm.weight": torch.ones(64)})
        unrounded = Unrounded(start.unrounded)
        self.linears = {"linear": LinearInit(unrounded, UniformGrid(bits), 2e-4, 2e-3)}

    def expect(self, batches):
        self.expected = list(batches)

    def __call__(self, parameters, _sequences, on_device):
        inputs = self.inputs[on_device]
        outputs = inputs * parameters["norm.weight"] @ parameters["linear.weight"].T
        return (outputs - inputs @ self.weight.T).square().mean()

    def trainer(self, schedule=SCHEDULE, **engine):
        return BlockTrainer(self.start, self.linears, self, schedule, Engine(**engine))


@pytest.mark.parametrize(
    ("rate", "kappa", "steps"),
    [(2e-3, 1e6, 40), (1e-7, 1e6, 10), (1e-7, 10, 40)],
    ids=["gaining", "standing still", "noisy"],
)
def test_training_ends_early_only_if_it_moves_no_held_out_loss(rate, kappa, steps):
    toy = Toy()
    toy.describe = str
    toy.linears = {"linear": replace(toy.linears["linear"], logit_lr=rate / 10, scale_lr=rate)}
    outcome = train_and_keep_best(
        LayerProblem(0, toy.start, lambda _: toy, held_out=range(8, 12), length=32),
        lambda _initial, _objective, tuning: toy.trainer(tuning.schedule),
        Gumbel(steps=40, scale_rate=rate, kappa=(kappa, kappa)),
        seed=0,
        runtime=Runtime(),
    )
    assert len(outcome.curves["training_loss"]) == steps
    assert outcome.curves["held_out_loss"][:, 0].tolist() == [steps]


def train(trainer, until):
    while trainer.state.steps_done < until:
        trainer.step()
    return trainer


@pytest.mark.parametrize(
    ("bits", "engine"),
    [
        (1, {}),
        ("ternary", {}),
        (2, {}),
        (3, {}),
        (4, {}),
        (2, {"state": torch.bfloat16}),
        pytest.param(3, FUSED, marks=needs_triton),
    ],
)
def test_training_moves_everything_and_lowers_the_held_out_loss(bits, engine):
    toy, held_out = Toy(bits), range(8, 12)
    trained = train(toy.trainer(**engine), 60).result()
    assert mean_loss(toy, trained.parameters(), held_out) < 0.5 * mean_loss(
        toy, toy.start.parameters(), held_out
    )
    for name, tensor in trained.tensors().items():
        assert not torch.equal(tensor, toy.start.tensors()[name]), name


@pytest.mark.parametrize("draws", [1, 2])
def test_a_block_trains_and_resumes_alike_with_the_reference_swapped_in(draws, monkeypatch):
    toy, schedule = Toy(3), scheduled(draws=draws)
    expected = train(toy.trainer(schedule), 20)
    monkeypatch.setattr("gsqflow.methods.gsq.trainer.TrainedLinear", ReferenceLinear)
    stopped, resumed = train(toy.trainer(schedule), 10), toy.trainer(schedule)
    stopped.validate(range(8, 12))
    resumed.state.restore(stopped.state.gather())
    result = train(resumed, 20).result()
    torch.testing.assert_close(resumed.state.losses, expected.state.losses, atol=0, rtol=1e-4)
    torch.testing.assert_close(result.tensors(), expected.result().tensors())
    assert result.flipped_share(toy.start) > 0


@pytest.mark.parametrize("engine", [{}, pytest.param(FUSED, marks=needs_triton)])
def test_a_restored_trainer_ends_in_the_same_state(engine):
    toy = Toy(3)
    resumed = toy.trainer(**engine)
    resumed.state.restore(train(toy.trainer(**engine), 3).state.gather())
    resumed.begin()
    assert toy.expected == [[n] for step in range(3, 60) for n in batch_at(step, 4, 8, 1)]
    expected = train(toy.trainer(**engine), 6).state.gather()
    torch.testing.assert_close(train(resumed, 6).state.gather(), expected, rtol=0, atol=0)


def test_uneven_micro_batches_give_the_whole_batchs_loss_and_gradient():
    toy, states = Toy(), []
    for toy.micro_batch in (7, 3, 2):
        states.append(train(toy.trainer(scheduled(batch=7)), 1).state.gather())
    for state in states[1:]:
        for name in ("losses", "linear.logit_momentum", "linear.momentum", "norm.weight.momentum"):
            torch.testing.assert_close(state[name], states[0][name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "limit", "size"), [(64, 9, 8), (64, 200, 64), (7, 4, 4), (6, 0, 1)]
)
def test_micro_batches_are_even_where_that_costs_little(count, limit, size):
    assert even_size(count, limit) == size


def test_the_processes_shares_cover_everything_once():
    for count, size in product(range(9), range(1, 6)):
        assert [n for rank in range(size) for n in ProcessGroup(rank, size).share(count)] == list(
            range(count)
        )


def test_a_process_holds_only_its_share_of_the_state():
    def held(process_group):
        trainer = Toy().trainer(process_group=process_group)
        return trainer._linears["linear"]._factors[0].logits.untyped_storage().nbytes()

    assert 4 * held(ProcessGroup(1, 4)) == held(ProcessGroup()) == 4 * 4 * 16 * 64


def test_the_schedule_runs_from_end_to_end():
    assert annealed(SCHEDULE, 0) == (500, 4, 1)
    assert annealed(SCHEDULE, 59) == pytest.approx((1000, 0.5, 0.1))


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
    by_token = ((outputs - targets) ** 2 / power / channel_rms).mean(-1)
    shares = torch.rand(4, 5)
    expected = {
        "plain": torch.nn.functional.mse_loss(outputs, targets),
        "normalized": (shares * by_token).mean(),
    }
    for name, value in expected.items():
        error = error_named(name, map(channel_power, targets.split(3)))
        torch.testing.assert_close(error(outputs, targets, shares), value)


@pytest.mark.parametrize("shape", [(1, 1, 32), (2, 9, 33), (3, 100, 64)])
@pytest.mark.parametrize("outputs", [1, 7, 200])
@pytest.mark.parametrize("one_layout", [False, True])
def test_the_cpu_linear_matches_torch(shape, outputs, one_layout, monkeypatch):
    monkeypatch.setattr("gsqflow.models.cpu_linear.ONE_LAYOUT", one_layout)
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


@pytest.mark.parametrize("rows", [1, 3, 5, 18, 45])
@torch.no_grad()
def test_padding_a_few_rows_changes_no_bit(rows, monkeypatch):
    inputs, weight = torch.randn(rows, 576), torch.randn(192, 576)
    padded = linear(inputs, weight, None)
    monkeypatch.setattr("gsqflow.models.cpu_linear.ROW_MULTIPLE", 1)
    assert torch.equal(padded, linear(inputs, weight, None))


@pytest.mark.parametrize(
    ("decay", "shares"),
    [
        ("constant", [1 / 3, 2 / 3, 1, 1, 1, 1]),
        ("linear", [1 / 3, 2 / 3, 1, 0.7, 0.4, 0.1]),
        ("cosine", [1 / 3, 2 / 3, 1, 0.775, 0.325, 0.1]),
    ],
)
def test_rates_warm_up_and_then_decay(decay, shares):
    schedule = scheduled(steps=6, warmup=2, decay=decay)
    assert [annealed(schedule, step)[2] for step in range(6)] == pytest.approx(shares)


class Pulled(Toy):
    """Each sequence pulls the weights in a fixed direction of its own."""

    def __init__(self):
        super().__init__()
        self.pulls, self.seen = torch.randn(12, 16, 64), []

    def __call__(self, parameters, sequences, _on_device):
        self.seen.append((sequences[0], parameters["linear.weight"].detach().clone()))
        return (parameters["linear.weight"] * self.pulls[sequences[0]]).sum()


@pytest.mark.parametrize("engine", [{}, pytest.param(FUSED, marks=needs_triton)])
def test_each_part_of_a_batch_gets_its_own_noise_and_their_gradients_add_up(engine):
    toy = Pulled()
    state = train(toy.trainer(scheduled(draws=2), **engine), 1).state.gather()
    sequences, weights = zip(*toy.seen, strict=True)
    assert list(sequences) == batch_at(0, 4, 8, 1)
    assert [torch.equal(weights[n], weights[n + 1]) for n in range(3)] == [True, False, True]
    pulled = sum(weight * toy.pulls[sequence] for sequence, weight in toy.seen) / 4
    expected = pulled.view(16, 2, 32).sum(-1) / toy.start.linears["linear"].scales
    torch.testing.assert_close(state["linear.momentum"], 0.05 * expected)
    assert state["linear.logit_momentum"].ne(0).all()


def test_a_step_of_several_draws_is_one_lion_step_on_their_sum():
    toy, noiseless = Toy(), {"kappa": (1e9, 1e9), "tau": (1e7, 1e7)}
    # At such a gain and temperature the noise has no effect.
    several, one = (
        train(toy.trainer(scheduled(draws, **noiseless)), 3).state.gather() for draws in (4, 1)
    )
    for name in ("losses", "linear.logit_momentum", "linear.momentum", "norm.weight.momentum"):
        torch.testing.assert_close(several[name], one[name], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("clip", [0.5, 1e6])
def test_clipping_scales_the_gradient_as_torch_does(clip):
    toy = Pulled()
    clipped, free = (train(toy.trainer(scheduled(clip=c)), 1).state.gather() for c in (clip, None))
    weight = torch.zeros(16, 64, requires_grad=True)
    weight.grad = toy.pulls[batch_at(0, 4, 8, 1)].mean(0)
    factor = weight.grad.norm() ** -1
    torch.nn.utils.clip_grad_norm_([weight], clip)
    for name in ("linear.momentum", "linear.logit_momentum"):
        torch.testing.assert_close(clipped[name], free[name] * factor * weight.grad.norm())


@pytest.mark.parametrize("draws", [1, 2])
def test_validation_leaves_training_alone_and_survives_a_restore(draws):
    toy, schedule = Toy("ternary"), scheduled(draws=draws)
    toy.linears["linear"] = replace(toy.linears["linear"], prior=Prior(factored=True))
    watched, resumed = train(toy.trainer(schedule), 3), toy.trainer(schedule)
    soft, hard = watched.validate(range(8, 12))
    assert soft != hard == mean_loss(toy, watched.result().parameters(), range(8, 12))
    resumed.state.restore(watched.state.gather())
    expected = train(toy.trainer(schedule), 6).state.gather() | {
        "validations": torch.tensor([[3, soft, hard]])
    }
    for trainer in (watched, resumed):
        torch.testing.assert_close(train(trainer, 6).state.gather(), expected, rtol=0, atol=0)
