"""Holding hand-written gradients to the Gumbel step in autograd."""

import torch
from torch.testing import assert_close

from gsqflow.formats.grid import Unrounded
from gsqflow.formats.weight import QuantizedWeight
from gsqflow.methods.gsq.logits import Prior
from gsqflow.methods.gsq.reference import ReferenceLinear
from gsqflow.methods.gsq.trained_linear import FACTOR_NUMBERS, Engine, LinearInit, TrainedLinear
from support.steps import FixedNoise, start, step_with

FIRST = 2**33 + 5  # the number of a matrix's first weight, past 32 bits
WARM = 5 * [(100, 4, 1.0)]  # kappa, tau and the fraction of the learning rates, for each step
COOLING = [(500, 4, 1.0), (1000, 0.5, 0.1)]
# Absolute and relative.
TOLERANCES = {"weights": (1e-5, 1.3e-6), "momenta": (1e-5, 1e-4), "scale_momenta": (5e-6, 1e-4)}


def matrix(grid, shape=(7, 33), **prior):
    """Return a quantized matrix with one group in each row, and how to train it."""
    codes, unrounded, _ = start(grid, shape)
    scales = torch.randn(shape[0], 1) / grid.spacing
    linear = LinearInit(Unrounded(unrounded), grid, 1e-4, 1e-3, Prior(**prior))
    return QuantizedWeight(codes, scales), linear


def assert_trains_as_the_reference(initial, linear, fused=False, draws=1, steps=WARM, **tolerances):
    """Give both the same noise and gradients. `tolerances` take the place of the usual ones."""
    within = {name: {"atol": a, "rtol": r} for name, (a, r) in (TOLERANCES | tolerances).items()}
    ours = TrainedLinear(initial, linear, Engine(fused), FIRST)
    reference = ReferenceLinear(initial, linear, Engine())
    prefixes = ("", "sign_")[: len(reference.logits)]
    state, expected = ours.state(), list(reference.state().values())
    if min(tau for _, tau, _ in steps) < 1:
        # A cold softmax saturates, and the sign of what is left of its gradient is mere rounding.
        for prefix, momentum in zip(prefixes, expected[1::2], strict=False):
            state[f"{prefix}logit_momentum"].restore(torch.randn_like(momentum))
            momentum.copy_(state[f"{prefix}logit_momentum"].gather())

    for number, settings in enumerate(steps):
        for draw in range(draws):
            seed, gradient = 2**62 + draws * number + draw, torch.randn(initial.shape)
            noise = _noise(reference.logits, seed, fused)
            step = step_with(FixedNoise(noise), *settings, seed)
            drawn = reference.sample(step_with(FixedNoise(noise), *settings))
            assert_close(ours.sample(step), drawn.detach(), **within["weights"])
            reference.accumulate(gradient, step)
            if draws == 1:
                ours.update(ours.reduce_scatter(gradient), step, step.lr_fraction)
            else:
                ours.accumulate(ours.reduce_scatter(gradient), step)
        reference.apply(step)
        if draws > 1:
            ours.apply(step_with(FixedNoise(noise), *settings))

    *factors, (change, momentum), (shift, _) = zip(expected[::2], expected[1::2], strict=True)
    for prefix, (logits, logit_momentum) in zip(prefixes, factors, strict=True):
        assert_close(state[f"{prefix}logit_momentum"].gather(), logit_momentum, **within["momenta"])
        assert_close(state[f"{prefix}logits"].gather(), logits.detach(), atol=1e-7, rtol=0)
    # Ours is of the gradient by the scale itself, whose sign is the same.
    assert_close(state["momentum"].gather(), momentum / reference.unit, **within["scale_momenta"])
    assert_close(state["change"].gather(), change.detach())
    assert_close(state["shift"].gather() if linear.biases else 0 * shift, shift.detach())
    assert_close(ours.result().parts(), reference.result().parts())


def _noise(logits, seed, fused):
    """Return the noise of one factor after another."""
    planes, count = logits[0].shape
    if not fused:
        return torch.randn(planes, count * len(logits))
    from support.kernel_noise import kernel_noise  # late, since Triton may be absent

    firsts = (FIRST + number * FACTOR_NUMBERS for number in range(len(logits)))
    return torch.cat([kernel_noise(seed, count, first)[:planes] for first in firsts], 1)
