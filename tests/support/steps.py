"""Training steps with noise of a test's choosing."""

import sys
from types import SimpleNamespace

import pytest
import torch

from gsqflow.formats.grid import Unrounded
from gsqflow.methods.gsq.logits import Prior, initial_logits
from gsqflow.methods.gsq.sampler import Place

needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton is for Linux only")


class FixedNoise:
    """Hands out the columns of one tensor, however they are asked for."""

    def __init__(self, values):
        self.values, self.used = values, 0

    def draw(self, shape):
        self.used += shape[1]
        return self.values[:, self.used - shape[1] : self.used]


def step_with(noise, kappa=100, tau=4, lr_fraction=1.0, seed=0):
    return SimpleNamespace(
        noise=noise,
        kappa=kappa,
        tau=tau,
        lr_fraction=lr_fraction,
        values=torch.tensor([kappa, tau, lr_fraction], dtype=torch.float32),
        seed=torch.tensor([seed]),
    )


def start(grid, shape=(7, 33)):
    unrounded = torch.empty(shape).uniform_(grid.low - 0.5, grid.high + 0.5)
    return grid.nearest(unrounded).to(torch.int8), unrounded, grid


def codes_of(kind, begun, own=None, state=torch.float32, first=0, **prior):
    """Return trainable codes for `own` rows of what `start` made, each row being one group."""
    codes, unrounded, grid = begun
    own, size = range(len(codes)) if own is None else own, codes.shape[1]
    part = slice(own.start * size, own.stop * size)
    (logits,) = initial_logits(codes, Unrounded(unrounded), grid, Prior(**prior), part)
    return kind(logits, Place(size, codes.numel(), part.start, first), state)


def distance_from_gumbel(noise):
    """The Kolmogorov-Smirnov statistic, which stays below 1.95 in 999 of 1,000 samples."""
    ordered = noise.flatten().double().sort().values
    gaps = (-(-ordered).exp()).exp() - torch.linspace(0, 1, len(ordered))
    return float(gaps.abs().max()) * len(ordered) ** 0.5
