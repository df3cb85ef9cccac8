import random
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import silu

from gsqflow.activations.hessian import ExpertStatistics
from gsqflow.activations.routed import ShardBatch
from gsqflow.config.recipe import Gptq, Hessian
from gsqflow.formats.grid import UniformGrid
from gsqflow.formats.uniform import Uniform
from gsqflow.methods.gptq.experts import expert_hessians, solve_stack
from gsqflow.methods.gptq.inverse_hessian import invert_hessian
from gsqflow.methods.gptq.solver import Solver, gptq, gptq_together
from gsqflow.models.experts.routing import DOWN, GATE_UP, Dispatch, ExpertFunction


def swiglu(gate_up):
    gate, up = gate_up.chunk(2, -1)
    return silu(gate) * up


def routing(tokens, experts, choices):
    gates, chosen = torch.randn(tokens, experts).softmax(-1).topk(choices)
    return chosen, gates


@pytest.mark.parametrize("seed", range(12))
def test_shards_add_up_to_a_loop_over_tokens_and_so_do_their_gradients(seed):
    torch.manual_seed(seed)
    source = random.Random(seed)
    tokens, count = source.randint(1, 20), source.randint(3, 9)
    inputs, (chosen, gates) = torch.randn(tokens, 16), routing(tokens, count, source.randint(1, 3))
    stacks = {GATE_UP: torch.randn(count, 16, 16), DOWN: torch.randn(count, 16, 8)}
    gate_up, down = (stack.requires_grad_() for stack in stacks.values())
    expected = torch.stack(
        [
            sum(g * down[e] @ swiglu(gate_up[e] @ x) for e, g in zip(numbers, weights, strict=True))
            for x, numbers, weights in zip(inputs, chosen, gates, strict=True)
        ]
    )
    actual, edge = torch.zeros_like(inputs), source.randint(1, count - 1)
    for shard in (range(edge), range(edge, count)):
        dispatch = Dispatch.of(chosen, gates, shard)
        assert dispatch.counts.tolist() == [int((chosen == expert).sum()) for expert in shard]
        if len(dispatch.tokens):
            own = {name: stack[shard.start : shard.stop] for name, stack in stacks.items()}
            function = ExpertFunction(swiglu)
            actual[dispatch.tokens] += function(inputs[dispatch.tokens], dispatch, own)
    upstream = torch.randn_like(inputs)
    gradients = [torch.autograd.grad(x, (gate_up, down), upstream) for x in (actual, expected)]
    torch.testing.assert_close(
        [actual, *gradients[0]], [expected, *gradients[1]], atol=1e-4, rtol=1e-4
    )


def hessians_of(inputs, chosen, gates, experts):
    statistics = ExpertStatistics(len(experts), inputs.shape[1], torch.device("cpu"), False)
    for rows in torch.arange(len(inputs)).chunk(2):
        dispatch = Dispatch.of(chosen[rows], gates[rows], experts)
        pairs = rows[dispatch.tokens][dispatch.rows]
        statistics.add(inputs[pairs], dispatch)
    return statistics.hessians


def test_each_hessian_comes_from_its_experts_tokens_weighted_by_their_gates():
    inputs, (chosen, gates) = torch.randn(50, 32), routing(50, 6, 2)
    hessians = hessians_of(inputs, chosen, gates, range(2, 5))
    for place, expert in enumerate(range(2, 5)):
        weights = (gates * (chosen == expert)).sum(1, keepdim=True)
        weighted = weights * inputs
        torch.testing.assert_close(hessians[place], weighted.T @ weighted)


@pytest.mark.parametrize(("power", "expected"), [(1, 1e4), (1e6, 1e-2)])
def test_an_attention_sink_counts_where_it_is_made_and_not_where_it_passes(power, expected):
    """The first token has nearly all of the layer's share, and the inputs are one-hot."""
    chosen, gates, every = torch.zeros(16, 1, dtype=torch.long), torch.ones(16, 1), range(1)
    powers, shares = torch.ones(16, 1), torch.ones(16)
    powers[0], shares[0] = power, 1e4
    dispatch = Dispatch.of(chosen, gates, every)
    batch = ShardBatch([0], dispatch, torch.eye(16), None, powers, shares, chosen, gates)
    routed = SimpleNamespace(batches=lambda *_, **__: [batch])
    stacks = {GATE_UP: torch.randn(1, 16, 16), DOWN: torch.randn(1, 16, 8)}
    hessians, _ = expert_hessians(
        stacks, ExpertFunction(swiglu), routed, every, Hessian(sequences=1), Gptq(), lambda *_: None
    )
    assert hessians[GATE_UP][0].diagonal().tolist() == pytest.approx([expected] + 15 * [1])


def test_matrices_solved_together_get_the_codes_they_get_alone():
    weights, inputs = torch.randn(3, 8, 160), torch.randn(3, 400, 160) * torch.rand(3, 1, 160)
    inverses = [invert_hessian(each.T @ each, 0.01) for each in inputs]
    together = gptq_together(
        list(weights), inverses, Uniform(UniformGrid(3), 32, torch.bfloat16), Solver(Gptq())
    )
    for result, weight, inverse in zip(together, weights, inverses, strict=True):
        alone = gptq(weight, inverse, Uniform(UniformGrid(3), 32, torch.bfloat16), Solver(Gptq()))
        assert torch.equal(result.weight.codes, alone.weight.codes)


def test_an_expert_with_no_tokens_is_rounded_to_nearest(caplog):
    inputs, stack = torch.randn(60, 32) @ torch.randn(32, 32), torch.randn(2, 8, 32)
    chosen, gates = torch.zeros(60, 1, dtype=torch.long), torch.ones(60, 1)
    hessians = hessians_of(inputs, chosen, gates, range(2))
    result = solve_stack(
        stack,
        hessians,
        [60, 0],
        Uniform(UniformGrid(3), 32, torch.float32),
        Solver(Gptq()),
        ["busy", "idle"],
    )
    nearest = (stack / result.weight.scales).round().clamp(-4, 3)
    assert [torch.equal(result.weight.codes[n].float(), nearest[n]) for n in (0, 1)] == [
        False,
        True,
    ]
    assert "singular" not in caplog.text
