"""The binary factors that training starts from."""

from dataclasses import replace

import torch
from torch import Tensor

from gsqflow.formats.binary_factors import LATENT_SIZE, SCALE_TYPE, SCALES, Factors, signs_of
from gsqflow.formats.weight import storable_scales

ROTATIONS, POWER_ITERATIONS = 30, 10
EPSILON = 1e-12
DAMPING = 0.1  # of the inputs' powers, as a fraction of their mean


def factorize_weight(weight: Tensor, input_power: Tensor, rank: int, paths: int) -> Factors:
    """Fit one path after another, with each column's error weighted by its input's power."""
    column_weights = (input_power / input_power.mean().clamp_min(EPSILON) + DAMPING).sqrt()
    residual, fitted = weight.float() * column_weights, []
    for _ in range(paths):
        fitted.append(_path(residual, rank))
        residual = residual - fitted[-1].dequantize()
    joined = Factors(*map(torch.cat, zip(*(vars(path).values() for path in fitted), strict=True)))
    joined = replace(joined, columns=joined.columns / column_weights)
    return replace(joined, **{n: storable_scales(getattr(joined, n), SCALE_TYPE) for n in SCALES})


def _path(weight: Tensor, rank: int) -> Factors:
    outputs, values, inputs = torch.linalg.svd(weight, full_matrices=False)
    root = values[:rank].sqrt().unsqueeze(1)
    both = _toward_signs(torch.cat([root * outputs.T[:rank], root * inputs[:rank]], 1))
    left, right = both.split(list(weight.shape), 1)
    rows, columns = _magnitudes(left), _magnitudes(right)
    # Given all else, the middle scales are a problem of least squares.
    first, second = signs_of(left) * rows, signs_of(right) * columns
    gram = ((first @ first.T) * (second @ second.T)).double()
    gram.diagonal().mul_(1 + 1e-6).add_(EPSILON)
    middle = torch.linalg.solve(gram, (first @ weight * second).sum(1).double()).float()
    parts = _latents(left), _latents(right), rows, middle, columns
    return Factors(*(part.unsqueeze(0) for part in parts))


def _toward_signs(factors: Tensor) -> Tensor:
    """Rotate `[rank, n]` factors, which keeps their product, until they resemble their signs."""
    for _ in range(ROTATIONS):
        first, _, second = torch.linalg.svd((signs_of(factors) @ factors.T).double())
        factors = (first @ second).float() @ factors
    return factors


def _magnitudes(factor: Tensor) -> Tensor:
    """Return the long side of the best rank-1 fit to a factor's magnitudes, with a mean of 1."""
    sizes = factor.abs()
    fit = torch.ones_like(sizes[0])
    for _ in range(POWER_ITERATIONS):
        fit = (sizes @ fit) @ sizes
        fit = fit / fit.mean().clamp_min(EPSILON**2)
    return fit


def _latents(factor: Tensor) -> Tensor:
    return factor * (LATENT_SIZE / factor.abs().mean().clamp_min(EPSILON))
