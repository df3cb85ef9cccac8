"""`gumbel.shifts: nearest`. test_reference.py checks its gradient."""

import pytest
import torch
from support.profiles import change_cpu_profile
from support.steps import FixedNoise, codes_of, needs_triton, start, step_with

from gsqflow.formats.grid import UniformGrid, Unrounded
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gsq.logits import Prior
from gsqflow.methods.gsq.pair import PairCodes
from gsqflow.methods.gsq.trained_linear import Engine, LinearInit, TrainedLinear


@pytest.mark.parametrize("bits", [3, 4, 8])
def test_the_candidates_are_the_two_codes_nearest_to_the_unrounded_value(bits):
    codes, unrounded, grid = start(UniformGrid(bits), (99, 99))
    found = grid.candidates(codes, Unrounded(unrounded), "nearest")
    levels = torch.tensor(grid.codes)
    nearest = levels[(unrounded.view(-1, 1) - levels).abs().topk(2, largest=False).indices]
    assert torch.equal(found.origins.long(), nearest.amin(1))
    assert torch.equal(
        codes_of(PairCodes, (codes, unrounded, grid), shifts="nearest").hard(), codes
    )


def test_a_share_of_the_groups_trains_as_it_does_in_the_whole(monkeypatch):
    change_cpu_profile(monkeypatch, weights_per_chunk=50)
    begun, scales = start(UniformGrid(3)), torch.randn(7)
    whole, share = (codes_of(PairCodes, begun, n, shifts="nearest") for n in (None, range(2, 6)))
    for _ in range(5):
        noise, gradient = torch.randn(2, 7 * 33), torch.randn(7, 33)
        for codes, rows in ((whole, slice(None)), (share, slice(2, 6))):
            step = step_with(FixedNoise(noise))
            codes.sample(scales[rows], step, torch.float32)
            codes.update(gradient[rows], scales[rows], step, 1e-3)
    torch.testing.assert_close(share.momentum, whole.momentum[:, 2 * 33 : 6 * 33])
    assert torch.equal(share.hard(), whole.hard()[2:6])
    assert not torch.equal(share.hard(), begun[0][2:6])


@needs_triton
@pytest.mark.parametrize("state", [torch.float32, torch.bfloat16])
def test_a_checkpoint_has_both_logits_as_the_kernels_do_and_restores_exactly(state):
    codes, unrounded, grid = start(UniformGrid(3))
    linear = LinearInit(Unrounded(unrounded), grid, 1e-3, 1e-3, Prior(shifts="nearest"))
    initial = QuantizedWeight(codes, torch.ones(7, 1))
    trained, resumed, fused = (
        TrainedLinear(initial, linear, Engine(fused, state=state), 0)
        for fused in (False, False, True)
    )
    step = step_with(FixedNoise(torch.randn(2, 7 * 33)))
    trained.sample(step)
    trained.update(torch.randn(7, 33), step, 1.0)
    for name, shard in trained.state().items():
        for other in (fused.state()[name], resumed.state()[name]):
            other.restore(shard.gather())
            assert torch.equal(other.gather(), shard.gather())
    assert torch.equal(fused.result().codes, trained.result().codes)
